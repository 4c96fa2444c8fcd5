"""Keeps what was decoded from a file, so that the next question about it need not wait."""

import hashlib
import io
import os
import time
from collections.abc import Hashable
from typing import Any, BinaryIO

from cachetools import LRUCache

from mlxserve.media.pool import CancelToken
from mlxserve.protocol.client import CLIENT

# About ten clips of 16 frames.
MAX_BYTES = 256 * 2**20
# What an entry takes beyond its content, so that empty ones cannot pile up.
_ENTRY_BYTES = 2048
# File systems stamp a change with a clock that ticks this often, or every two seconds if old.
_TICK_NS, _OLD_TICK_NS = 20 * 10**6, 2 * 10**9


class MediaCache:
    """Decoded clips, transcripts and documents. Each client finds only its own."""

    def __init__(self) -> None:
        self._entries: LRUCache[Hashable, tuple[Any, int]]
        self._entries = LRUCache(MAX_BYTES, getsizeof=lambda entry: entry[1])

    @property
    def size(self) -> int:
        return int(self._entries.currsize)

    def get(self, key: Hashable) -> Any:
        value, _ = self._entries.get((CLIENT.get(), key), (None, 0))
        return value

    def put(self, key: Hashable, value: object, size: int, room: int) -> None:
        """Keep a value of `size` bytes, if the whole cache can then stay within `room`."""
        size += _ENTRY_BYTES
        if size <= min(room, MAX_BYTES):
            self.trim(room - size)
            self._entries[CLIENT.get(), key] = value, size

    def trim(self, room: int) -> None:
        """Drop the entries that were used longest ago, until the rest fit."""
        while self.size > max(room, 0):
            self._entries.popitem()


def fingerprint(file: BinaryIO, token: CancelToken) -> Hashable:
    """Return something that differs whenever a file's content does."""
    if not isinstance(file, io.BytesIO):
        # No program can set the time of the last change back, as it can the time of modification.
        status = os.fstat(file.fileno())
        tick = _TICK_NS if status.st_ctime_ns % 10**9 else _OLD_TICK_NS
        # Within one tick, a further change would leave the same stamp.
        if abs(time.time_ns() - status.st_ctime_ns) > tick:
            stamps = status.st_mtime_ns, status.st_ctime_ns
            return status.st_dev, status.st_ino, status.st_size, stamps
    file.seek(0)
    digest = hashlib.sha256()
    while piece := file.read(2**20):
        token.check()
        digest.update(piece)
    return digest.digest()
