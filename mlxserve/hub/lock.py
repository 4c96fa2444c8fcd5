"""A lock on a folder, which keeps other processes from writing the same model."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_POLL_SECONDS = 0.2


@contextlib.contextmanager
def locked(folder: Path, if_held: Callable[[], None]) -> Iterator[None]:
    """Hold the lock. While another has it, `if_held` is called repeatedly, and may raise."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        while not _try_to_lock(descriptor):
            if_held()
            time.sleep(_POLL_SECONDS)
        yield
    finally:
        os.close(descriptor)


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # A network drive may have no locks.
        return not isinstance(error, BlockingIOError)
    return True
