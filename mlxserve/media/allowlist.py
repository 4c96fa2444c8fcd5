"""The folders whose files a request may name."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from mlxserve.protocol.errors import ServeError

_SETTING = "--video-dir-allowlist"


class Allowlist:
    """Opens local files, but only inside the allowed folders.

    The folders are resolved once and then known by inode, since a path has many spellings.
    """

    def __init__(self, folders: Iterable[str]) -> None:
        self._roots: set[tuple[int, int]] = set()
        self.warnings: list[str] = []
        for folder in folders:
            try:
                status = Path(folder).expanduser().stat() if folder else None
            except OSError:
                status = None
            if status is None or not stat.S_ISDIR(status.st_mode):
                self.warnings.append(
                    f"{_SETTING}: {folder!r} is not a folder; if you make it, restart the server"
                )
                continue
            if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                self.warnings.append(f"{_SETTING}: other users can write to {folder}")
            self._roots.add(_identity(status))

    def open(self, path: str) -> BinaryIO:
        """Open an allowed file.

        Every refusal reads the same, so none tells whether a file exists.
        """
        try:
            if self._roots and Path(path).is_absolute():
                real = Path(os.path.realpath(path))
                for folder in reversed(real.parents):
                    if _identity(folder.stat()) in self._roots:
                        return self._descend(folder, real.relative_to(folder).parts)
        except (OSError, ValueError):
            pass
        rule = f"a local file must be a regular file, named by its full path, inside {_SETTING}"
        if not self._roots:
            rule += ", which is empty"
        raise ServeError(rule)

    def _descend(self, root: Path, names: tuple[str, ...]) -> BinaryIO:
        """Open a path one name at a time, following no symlink, so that a swap cannot escape."""
        descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if _identity(os.fstat(descriptor)) not in self._roots:
                raise PermissionError
            for name in names:
                # Without O_NONBLOCK, opening a FIFO would wait for a writer.
                flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
                parent, descriptor = descriptor, os.open(name, flags, dir_fd=descriptor)
                os.close(parent)
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise PermissionError
        except BaseException:
            os.close(descriptor)
            raise
        return os.fdopen(descriptor, "rb")


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
