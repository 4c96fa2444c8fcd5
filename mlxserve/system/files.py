"""Writing a file atomically, and locking a file or a folder against other processes."""

import contextlib
import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

# The mode of a file that only its owner may read.
PRIVATE = 0o600
# The suffix of a file that `atomic_write` has not finished.
UNFINISHED = ".part"

# A temporary file's name has this much of its target's, since the length of a name is limited.
_NAME_CHARACTERS = 48
_POLL_SECONDS = 0.2


@contextlib.contextmanager
def atomic_write(
    path: Path, *, mode: int = 0o666, keep_mode: bool = False, sync: bool = False
) -> Iterator[BinaryIO]:
    """Yield a temporary file, which takes the place of `path` if the block succeeds.

    It has `mode`, less the umask, from its first byte. With `keep_mode` it has the mode of the
    file that it replaces, if there is one. With `sync` it is on the disk before it replaces that.
    """
    name = f".{path.name[:_NAME_CHARACTERS]}.{secrets.token_hex(4)}.{os.getpid()}{UNFINISHED}"
    temporary = path.with_name(name)
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if keep_mode and path.exists():
                shutil.copymode(path, temporary)
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def is_abandoned(path: Path) -> bool:
    """Whether this is a temporary file of `atomic_write` whose process has exited."""
    pid = path.stem.rpartition(".")[2]
    if path.suffix != UNFINISHED or not pid.isdecimal():
        return False
    try:
        os.kill(int(pid), 0)
    except (OSError, OverflowError):
        return True
    return False


def try_lock(descriptor: int) -> bool:
    """Lock an open file or folder until it is closed. Returns False if another holds the lock."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        # A network drive may have no locks, and must still be usable.
        return True
    return True


@contextlib.contextmanager
def locked(folder: Path, if_held: Callable[[], None]) -> Iterator[None]:
    """Hold a folder's lock. While another has it, `if_held` is called repeatedly, and may raise."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        while not try_lock(descriptor):
            if_held()
            time.sleep(_POLL_SECONDS)
        yield
    finally:
        os.close(descriptor)
