"""Manages the disk cache's folder: its permissions, its size limit and the expiry of entries."""

import contextlib
import errno
import os
import plistlib
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from mlxserve.settings.declared import Settings
from mlxserve.system.files import UNFINISHED, is_abandoned

# Change this if an entry's layout changes, or what our own code computes for one.
FORMAT = 1
SPAN, SNAPSHOT = ".span", ".state"
# An empty file that says which model and libraries a subfolder is for.
LABEL = ".label"
# A file that holds the path of a checkpoint whose prompts a subfolder has.
SOURCE = ".source"
LIFETIME_SECONDS = 7 * 86400

_DEFAULT_MAX_BYTES = 10 * 2**30
# The folder is measured again after this share of its limit has been written, so that servers
# which share it overshoot by no more than that each.
_RECOUNT_SHARE = 0.02
# A file's header and checksum take less than this.
_OVERHEAD_BYTES = 2**14
# What backup programs other than Time Machine look for (bford.info/cachedir).
_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n"


class File(NamedTuple):
    """One cache file, with the time of its last use."""

    used: float
    size: int
    path: Path


class DiskCacheFolder:
    """The folder that holds every model's cached prefixes. Several servers may share it."""

    def __init__(self, settings: Settings) -> None:
        self.path = Path(settings.cache_dir).expanduser().absolute() / "prompts"
        self._size = settings.disk_cache_size
        self._allowance = 0

    def files(self) -> list[File]:
        """List the cache files, least recently used first.

        Files that are not ours are never counted or removed.
        """
        found = []
        for path in self.path.glob("*/*-*"):
            with contextlib.suppress(OSError):
                if path.suffix in (SPAN, SNAPSHOT, UNFINISHED):
                    status = path.stat()
                    found.append(File(status.st_mtime, status.st_size, path))
        return sorted(found, key=lambda file: (file.used, -_position(file.path)))

    def limit(self, held: int) -> int:
        """The size limit in bytes, given that the cache now holds `held`.

        Those count as free space, or the default limit would shrink as the cache filled.
        """
        if self._size is not None:
            return self._size
        existing = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        return min(_DEFAULT_MAX_BYTES, (shutil.disk_usage(existing).free + held) // 10)

    def make_room(self, size: int) -> None:
        """Reserve space for an entry of `size` bytes, evicting others if needed."""
        size += _OVERHEAD_BYTES
        if size > self._allowance or not self.path.is_dir():
            self._create()
            self._allowance = self.prune(size)
        if size > self._allowance:
            raise OSError(errno.EFBIG, "an entry is larger than --disk-cache-size")
        self._allowance -= size

    def prune(self, wanted: int = 0) -> int:
        """Remove expired files, then the least recently used until `wanted` bytes fit.

        Returns the bytes that may be written before the folder is measured again.
        """
        files, now = self.files(), time.time()
        held = sum(file.size for file in files)
        limit = self.limit(held)
        room = int(limit * _RECOUNT_SHARE)
        # Nothing is evicted for an entry that could never fit.
        if wanted <= limit:
            room = max(room, wanted)
        for file in files:
            stale = now - file.used > LIFETIME_SECONDS or is_abandoned(file.path)
            # A server whose cache is off leaves the others' entries alone.
            if stale or (limit and held + room > limit):
                held -= file.size
                file.path.unlink(missing_ok=True)
        return room

    def clear(self) -> list[File]:
        """Remove every cache file, and return what was removed."""
        files = self.files()
        self.remove(list(self.path.glob("*/")))
        return files

    def subfolders_for(self, matches: Callable[[Path], bool]) -> list[Path]:
        """The subfolders that hold prompts of the checkpoints whose paths match."""
        found = []
        for source in self.path.glob(f"*/*{SOURCE}"):
            with contextlib.suppress(OSError):
                if matches(Path(os.fsdecode(source.read_bytes()))):
                    found.append(source.parent)
        return found

    def remove(self, subfolders: list[Path]) -> None:
        """Remove our files from these subfolders, and each that is then empty."""
        entries = [f"*-*{suffix}" for suffix in (SPAN, SNAPSHOT, UNFINISHED)]
        for subfolder in subfolders:
            for pattern in [*entries, f"*{LABEL}", f"*{SOURCE}"]:
                for path in subfolder.glob(pattern):
                    path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                subfolder.rmdir()

    def _create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.chmod(0o700)
        tag = self.path / "CACHEDIR.TAG"
        if not tag.exists():
            exclude_from_time_machine(self.path)
            tag.write_text(_TAG)


def exclude_from_time_machine(path: Path) -> None:
    """On macOS, keep a folder out of backups.

    This sets the same attribute as `tmutil addexclusion`, which can take many seconds.
    """
    if sys.platform == "darwin":
        value = plistlib.dumps("com.apple.backupd", fmt=plistlib.FMT_BINARY).hex()
        name = "com.apple.metadata:com_apple_backup_excludeItem"
        command = ["/usr/bin/xattr", "-wx", name, value, os.fspath(path)]
        subprocess.run(command, capture_output=True, check=False)


def _position(path: Path) -> int:
    """The token position at the start of a cache file's name."""
    number = path.name.partition("-")[0]
    return int(number) if number.isdecimal() else 0
