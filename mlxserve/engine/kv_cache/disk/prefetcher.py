"""Holds a new sequence back while the disk is asked for its prompt. Decoding goes on meanwhile."""

import logging
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from mlxserve.engine.kv_cache.cache import Span
from mlxserve.engine.kv_cache.disk.convert import from_raw
from mlxserve.engine.kv_cache.disk.record import RawArrays
from mlxserve.engine.kv_cache.disk.store import (
    MIN_TOKENS,
    DiskStore,
    Piece,
    joined,
    size_of,
)
from mlxserve.engine.kv_cache.prefix import PrefixCache
from mlxserve.engine.sequence import Sequence
from mlxserve.protocol.errors import describe

log = logging.getLogger(__name__)

# A disk that has not answered by then is a miss.
_LONGEST_SECONDS = 30.0
# With fewer tokens than this left to compute, the disk is not asked.
_MIN_GAIN = 16
# How long an engine with nothing else to do waits at a time, before it looks for commands.
_IDLE_SECONDS = 0.05


class _Fetched(NamedTuple):
    """What the disk has of a prompt, beyond what memory has."""

    length: int
    pieces: list[Piece]
    snapshot: RawArrays | None


class DiskPrefetcher:
    """The sequences that wait for the disk, and the thread that reads it."""

    def __init__(self, prefixes: PrefixCache, store: DiskStore | None) -> None:
        self._prefixes, self._store = prefixes, store
        self._thread = ThreadPoolExecutor(1, "disk-reader")
        self.waiting: deque[Sequence] = deque()
        # For the first that waits. One at a time, so a start that they share is read only once.
        self._fetch: Future[_Fetched | None] | None = None
        self._deadline = 0.0

    def add(self, sequence: Sequence) -> bool:
        """Take a sequence if the disk might have more of it than memory. Returns whether it did."""
        if waits := self._shortfall(sequence) is not None:
            self.waiting.append(sequence)
        return waits

    def ready(self, room: int, idle: bool) -> list[Sequence]:
        """The sequences that need wait no longer. Up to `room` bytes of each are now in memory."""
        ready: list[Sequence] = []
        while self.waiting:
            sequence = self.waiting[0]
            if self._fetch is None and (counts := self._shortfall(sequence)):
                self._fetch = self.fetch(sequence.keys[: sequence.reusable], *counts)
                self._deadline = time.monotonic() + _LONGEST_SECONDS
            if fetch := self._fetch:
                wait([fetch], _IDLE_SECONDS if idle and not ready else 0)
                if not (fetch.done() or sequence.finished or time.monotonic() > self._deadline):
                    break
                self._fetch = None
                if not fetch.cancel() and fetch.done() and (fetched := fetch.result()):
                    self._try_adopt(sequence.keys, fetched, room)
            ready.append(self.waiting.popleft())
        return ready

    def fetch(self, keys: list[int], usable: int, matched: int) -> Future[_Fetched | None]:
        """Read more of these keys than the `usable` in memory, which has spans for `matched`."""

        def read() -> _Fetched | None:
            assert self._store
            try:
                return _read(self._store, keys, usable, matched, self._prefixes.needs_snapshots)
            except Exception as error:
                log.warning("The disk cache could not be read (%s)", describe(error))
                return None

        return self._thread.submit(read)

    def _try_adopt(self, keys: list[int], fetched: _Fetched, room: int) -> None:
        try:
            self._adopt(keys, fetched, room)
        except Exception as error:
            log.warning("An entry of the disk cache could not be used (%s)", describe(error))
            self._prefixes.clear()

    def _adopt(self, keys: list[int], fetched: _Fetched, room: int) -> None:
        length, pieces, snapshot = fetched
        prefixes, first = self._prefixes, pieces[0][0]
        size = sum(size_of(arrays) for _, arrays in pieces)
        if size > room:
            length, size = first + (length - first) * max(room, 0) // size, room
        prefixes.resize(max(prefixes.capacity - size, 0), spared=[keys[:length]])
        # What it was to be joined to may have been evicted since.
        if prefixes.match(keys)[1] < first or (snapshot is not None and length < fetched.length):
            return

        def span(start: int, end: int) -> Span:
            # Each piece is freed once it is on the device, so that the prompt exists once.
            while len(pieces) > 1 and pieces[1][0] <= start:
                del pieces[0]
            return from_raw(joined(pieces, start, end))

        snapshots = {} if snapshot is None else {length: from_raw(snapshot)}
        prefixes.insert(keys[:length], span, snapshots)

    def _shortfall(self, sequence: Sequence) -> tuple[int, int] | None:
        """What is in memory, as `match` counts it, if the disk might have enough more."""
        if self._store is None or sequence.finished or sequence.prompt_length < MIN_TOKENS:
            return None
        keys = sequence.keys[: sequence.reusable]
        usable, matched = self._prefixes.match(keys)
        return (usable, matched) if len(keys) - usable >= _MIN_GAIN else None


def _read(
    store: DiskStore, prompt: list[int], usable: int, matched: int, needs_snapshot: bool
) -> _Fetched | None:
    keys = store.keys(prompt)
    links = store.chain(keys)
    length, snapshot = links[-1].end if links else 0, None
    if needs_snapshot and length > usable:
        snapshots = store.snapshots(keys[:length])
        if (length := max(snapshots, default=0)) > usable:
            snapshot = store.read_snapshot(snapshots[length])
            store.touch([snapshots[length]])
    if length <= usable or (needs_snapshot and snapshot is None):
        return None
    pieces: list[Piece] = []
    for link in links:
        if link.end > min(matched, length - 1) and link.start < length:
            if (piece := store.read_span(link, keys)) is None:
                return _Fetched(link.start, pieces, None) if pieces and not needs_snapshot else None
            pieces.append(piece)
    return _Fetched(length, pieces, snapshot)
