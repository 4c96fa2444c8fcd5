"""The folder of the disk cache, as a whole: private, bounded, and emptied of what is old."""

import contextlib
import errno
import os
import plistlib
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from mlxserve.core.settings import Settings

FORMAT = 1
SPAN, SNAPSHOT, UNFINISHED = ".span", ".state", ".part"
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
    used: float
    size: int
    path: Path


class DiskCacheFolder:
    def __init__(self, settings: Settings) -> None:
        self.path = Path(settings.cache_dir).expanduser().absolute() / "prompts"
        self._size = settings.disk_cache_size
        self._allowance = 0

    def files(self) -> list[File]:
        """The least recently used first. Nothing but our own entries is ever counted or removed."""
        found = []
        for path in self.path.glob("*/*-*"):
            with contextlib.suppress(OSError):
                if path.suffix in (SPAN, SNAPSHOT, UNFINISHED):
                    status = path.stat()
                    found.append(File(status.st_mtime, status.st_size, path))
        return sorted(found, key=lambda each: (each.used, -_position(each.path)))

    def limit(self, held: int) -> int:
        """What it holds counts as free, or the default would shrink as it filled."""
        if self._size is not None:
            return self._size
        existing = next(each for each in (self.path, *self.path.parents) if each.exists())
        return min(_DEFAULT_MAX_BYTES, (shutil.disk_usage(existing).free + held) // 10)

    def make_room(self, size: int) -> None:
        size += _OVERHEAD_BYTES
        if size > self._allowance or not self.path.is_dir():
            self._create()
            self._allowance = self.prune(size)
        if size > self._allowance:
            raise OSError(errno.EFBIG, "an entry is larger than --disk-cache-size")
        self._allowance -= size

    def prune(self, wanted: int = 0) -> int:
        """Remove what has expired, and then the oldest. Gives the bytes that may now be written."""
        files, now = self.files(), time.time()
        held = sum(each.size for each in files)
        limit = self.limit(held)
        room = max(wanted if wanted <= limit else 0, int(limit * _RECOUNT_SHARE))
        for each in files:
            stale = now - each.used > LIFETIME_SECONDS or _is_orphan(each.path)
            # A server whose cache is off leaves the others' entries alone.
            if stale or (limit and held + room > limit):
                held -= each.size
                each.path.unlink(missing_ok=True)
        return room

    def clear(self) -> list[File]:
        files = self.files()
        for each in files:
            each.path.unlink(missing_ok=True)
        for folder in self.path.glob("*/"):
            with contextlib.suppress(OSError):
                folder.rmdir()
        return files

    def _create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.chmod(0o700)
        tag = self.path / "CACHEDIR.TAG"
        if not tag.exists():
            exclude_from_time_machine(self.path)
            tag.write_text(_TAG)


def exclude_from_time_machine(path: Path) -> None:
    """It sets the attribute that `tmutil addexclusion` does, which itself can take many seconds."""
    if sys.platform == "darwin":
        value = plistlib.dumps("com.apple.backupd", fmt=plistlib.FMT_BINARY).hex()
        name = "com.apple.metadata:com_apple_backup_excludeItem"
        command = ["/usr/bin/xattr", "-wx", name, value, os.fspath(path)]
        subprocess.run(command, capture_output=True, check=False)


def _is_orphan(path: Path) -> bool:
    """A file that a worker was writing when it ended."""
    writer = path.stem.rpartition(".")[2]
    try:
        if path.suffix == UNFINISHED and writer.isdecimal():
            os.kill(int(writer), 0)
    except (OSError, OverflowError):
        return True
    return False


def _position(path: Path) -> int:
    number = path.name.partition("-")[0]
    return int(number) if number.isdecimal() else 0
