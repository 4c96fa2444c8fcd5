"""Moves prefixes between the engine and the disk. One thread reads, and another writes.

Neither does any MLX work: they see only the memory of arrays that the engine has evaluated.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxserve.core.errors import describe
from mlxserve.worker.arrays import bytes_in
from mlxserve.worker.generate.kv_cache.cache import Snapshot, Span
from mlxserve.worker.generate.kv_cache.disk.record import Arrays, Bytes
from mlxserve.worker.generate.kv_cache.disk.store import DiskStore, Keys, Piece, joined, size_of
from mlxserve.worker.generate.kv_cache.prefix import Stored

log = logging.getLogger(__name__)

# A shorter prompt is soon computed again, and is not worth the disk's wear.
MIN_TOKENS = 128
# Writes that wait keep their arrays alive. Past this many, more are dropped.
_MOST_WAITING = 64
# Between two snapshots lie spans of this many times their size.
_SNAPSHOT_SPACING = 2
_HELD_BACK = 4


@dataclass(frozen=True)
class Fetched:
    """It stands for a cache's row, to the tree that takes it."""

    length: int
    pieces: list[Piece]
    state: Arrays

    def span(self, row: int, start: int, end: int) -> Span:
        return _on_device(joined(self.pieces, start, end))

    def snapshot(self, row: int) -> Snapshot:
        return _on_device(self.state)


class DiskTier:
    def __init__(self, shelf: DiskStore) -> None:
        self._shelf = shelf
        self._reader = ThreadPoolExecutor(1, "disk-reader")
        self._writer = ThreadPoolExecutor(1, "disk-writer")
        self._places = threading.Semaphore(_MOST_WAITING)
        # The latest conversations' last snapshots, which are written only if the worker stops.
        self._held_back: deque[tuple[Keys, Snapshot]] = deque(maxlen=_HELD_BACK)
        self._complaint = ""

    def fetch(
        self, keys: list[int], usable: int, matched: int, needs_snapshot: bool
    ) -> Future[Fetched | None]:
        """More of these keys than the `usable` in memory, which has spans for the `matched`."""

        def read() -> Fetched | None:
            try:
                return self._read(np.array(keys, np.int64), usable, matched, needs_snapshot)
            except Exception as error:
                log.warning("The disk cache could not be read (%s)", describe(error))
                return None

        return self._reader.submit(read)

    def save(self, keys: list[int], stored: Stored, next_turn: int) -> None:
        """`next_turn` is the last position at which a later prompt is likely to resume."""
        if stored.length >= MIN_TOKENS and self._places.acquire(blocking=False):
            mx.eval([span for _, span in stored.spans], list(stored.snapshots.values()))
            own = np.array(keys[: stored.length], np.int64)
            job = self._writer.submit(self._writing, lambda: self._write(own, stored, next_turn))
            job.add_done_callback(lambda _: self._places.release())

    def close(self) -> None:
        self._writer.submit(self._writing, self._write_held_back)
        self._writer.shutdown()

    def _read(self, keys: Keys, usable: int, matched: int, needs_snapshot: bool) -> Fetched | None:
        links = self._shelf.chain(keys)
        length, state = links[-1].end if links else 0, None
        if needs_snapshot and length > usable:
            snapshots = self._shelf.snapshots(keys[:length])
            if (length := max(snapshots, default=0)) > usable:
                state = self._shelf.read_snapshot(snapshots[length])
                self._shelf.touch([snapshots[length]])
        if length <= usable or (needs_snapshot and state is None):
            return None
        pieces: list[Piece] = []
        for link in (each for each in links if each.end > min(matched, length - 1)):
            if link.start >= length:
                break
            if (piece := self._shelf.read_span(link, keys)) is None:
                return Fetched(link.start, pieces, []) if pieces and not needs_snapshot else None
            pieces.append(piece)
        return Fetched(length, pieces, state or [])

    def _write(self, keys: Keys, stored: Stored, next_turn: int) -> None:
        self._shelf.write_spans(keys, [(start, _as_bytes(span)) for start, span in stored.spans])
        candidates = {at: each for at, each in stored.snapshots.items() if at <= next_turn}
        if not candidates:
            return
        # A snapshot can outweigh thousands of tokens, so one for every turn would wear the disk.
        token_bytes = sum(bytes_in(span) for _, span in stored.spans) / len(keys)
        written = self._shelf.snapshots(keys)
        self._shelf.touch(list(written.values())[:1] + list(written.values())[-1:])
        positions = list(written)
        for at, snapshot in candidates.items():
            arrays = _as_bytes(snapshot)
            gap = _SNAPSHOT_SPACING * size_of(arrays) / token_bytes if token_bytes else at / 2
            if at >= MIN_TOKENS and all(abs(at - other) > gap for other in positions):
                self._shelf.write_snapshot(keys[:at], arrays)
                positions.append(at)
        others = [each for each in self._held_back if not _starts(keys, each[0])]
        last = max(candidates)
        self._held_back.clear()
        self._held_back += others + [(keys[:last], candidates[last])] * (last not in positions)

    def _write_held_back(self) -> None:
        for keys, snapshot in reversed(self._held_back):
            self._shelf.write_snapshot(keys, _as_bytes(snapshot))

    def _writing(self, job: Callable[[], None]) -> None:
        try:
            job()
            self._complaint = ""
        except Exception as error:
            # A full disk would otherwise be reported with every request.
            complaint = error.strerror if isinstance(error, OSError) else None
            if (complaint := complaint or describe(error)) != self._complaint:
                log.warning("The disk cache could not be written: %s", complaint)
            self._complaint = complaint


def _starts(keys: Keys, start: Keys) -> bool:
    return np.array_equal(keys[: len(start)], start)


def _as_bytes(arrays: list[mx.array | None]) -> Arrays:
    def convert(array: mx.array) -> Bytes:
        view = memoryview(array)  # type: ignore[arg-type]
        data = np.frombuffer(view if view.c_contiguous else view.tobytes(), np.uint8)
        shape = (*array.shape[:-1], array.shape[-1] * array.itemsize)
        return Bytes(str(array.dtype).removeprefix("mlx.core."), data.reshape(shape))

    return [None if array is None else convert(array) for array in arrays]


def _on_device(arrays: Arrays) -> list[mx.array | None]:
    return [
        None if each is None else mx.array(each.data).view(getattr(mx, each.dtype))
        for each in arrays
    ]
