"""Holds a new sequence back while the disk is asked for its prompt. Decoding goes on meanwhile."""

import logging
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from mlxserve.engine.kv_cache.cache import Span
from mlxserve.engine.kv_cache.disk.convert import from_raw
from mlxserve.engine.kv_cache.disk.record import RawArrays
from mlxserve.engine.kv_cache.disk.store import (
    MIN_TOKENS,
    DiskStore,
    Keys,
    Piece,
    SpanFile,
    joined,
    size_of,
)
from mlxserve.engine.kv_cache.near_miss import is_near_miss
from mlxserve.engine.kv_cache.prefix import PrefixCache, PrefixMatch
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


class _Answer(NamedTuple):
    """What was read for a prompt, and the last file that the prompt matches, read or not."""

    fetched: _Fetched | None = None
    last_file: SpanFile | None = None


class DiskPrefetcher:
    """The sequences that wait for the disk, and the thread that reads it."""

    def __init__(self, prefixes: PrefixCache, store: DiskStore | None) -> None:
        self._prefixes = prefixes
        self._store = store
        self._thread = ThreadPoolExecutor(1, "disk-reader")
        self.waiting: deque[Sequence] = deque()
        # For the first that waits. One at a time, so a start that they share is read only once.
        self._fetch: Future[_Answer] | None = None
        self._deadline = 0.0

    def add(self, sequence: Sequence) -> bool:
        """Take a sequence if the disk might have more of it than memory. Returns whether it did."""
        if self._partial_match(sequence) is None:
            return False
        self.waiting.append(sequence)
        return True

    def ready(self, room: int, idle: bool) -> list[Sequence]:
        """The sequences that need wait no longer. Up to `room` bytes of each are now in memory."""
        ready: list[Sequence] = []
        while self.waiting:
            sequence = self.waiting[0]
            if self._fetch is None:
                self._start_fetch(sequence)
            fetch = self._fetch
            if fetch:
                wait([fetch], _IDLE_SECONDS if idle and not ready else 0)
                if not (fetch.done() or sequence.finished or time.monotonic() > self._deadline):
                    break
                self._fetch = None
                if not fetch.cancel() and fetch.done():
                    self._take(sequence, fetch.result(), room)
            ready.append(self.waiting.popleft())
        return ready

    def fetch(self, keys: list[int], usable: int, matched: int) -> Future[_Answer]:
        """Read more of these keys than the `usable` in memory, which has spans for `matched`."""

        def read() -> _Answer:
            store, needs_snapshot = self._store, self._prefixes.needs_snapshots
            assert store
            try:
                stored_keys = store.keys(keys)
                files = store.chain(stored_keys)
                if not files:
                    return _Answer()
                fetched = _read(store, stored_keys, files, usable, matched, needs_snapshot)
                return _Answer(fetched, _with_longer_branch(store, stored_keys, files[-1]))
            except Exception as error:
                log.warning("The disk cache could not be read (%s)", describe(error))
                return _Answer()

        return self._thread.submit(read)

    def _start_fetch(self, sequence: Sequence) -> None:
        in_memory = self._partial_match(sequence)
        if in_memory:
            self._fetch = self.fetch(sequence.keys[: sequence.num_reusable], *in_memory)
            self._deadline = time.monotonic() + _LONGEST_SECONDS

    def _take(self, sequence: Sequence, answer: _Answer, room: int) -> None:
        """Put what was read into memory, and tell the sequence what the disk had of it."""
        fetched, file = answer
        if file is None:
            return
        keys = sequence.keys[: sequence.num_reusable]
        in_memory = self._prefixes.match(keys)
        num_usable = in_memory.num_usable
        if fetched:
            self._try_adopt(keys, fetched, room)
            num_usable = self._prefixes.match(keys).num_usable
            sequence.read_from_disk = range(in_memory.num_usable, num_usable)
        is_closest = file.end >= in_memory.num_matched
        if is_closest and is_near_miss(keys, num_usable, file.end, file.branch):
            sequence.parts_at = file.end

    def _try_adopt(self, keys: list[int], fetched: _Fetched, room: int) -> None:
        try:
            self._adopt(keys, fetched, room)
        except Exception as error:
            log.warning("An entry of the disk cache could not be used (%s)", describe(error))
            self._prefixes.clear()

    def _adopt(self, keys: list[int], fetched: _Fetched, room: int) -> None:
        length, pieces, snapshot = fetched
        prefixes = self._prefixes
        first = pieces[0].start
        size = sum(size_of(piece.arrays) for piece in pieces)
        if size > room:
            length = first + (length - first) * max(room, 0) // size
            size = room
        prefixes.resize(max(prefixes.capacity - size, 0), spared=[keys[:length]])
        if prefixes.match(keys).num_matched < first:
            # The tokens before the first piece have been evicted meanwhile.
            return
        if snapshot is not None and length < fetched.length:
            # The snapshot is of no use without all the spans before it.
            return

        def span(start: int, end: int) -> Span:
            # Each piece is freed once it is on the device, so that the prompt exists once.
            while len(pieces) > 1 and pieces[1].start <= start:
                del pieces[0]
            return from_raw(joined(pieces, start, end))

        snapshots = {} if snapshot is None else {length: from_raw(snapshot)}
        prefixes.insert(keys[:length], span, snapshots)

    def _partial_match(self, sequence: Sequence) -> PrefixMatch | None:
        """What memory has of a prompt, or None if the disk could not add enough to that."""
        if self._store is None or sequence.finished or sequence.prompt_length < MIN_TOKENS:
            return None
        keys = sequence.keys[: sequence.num_reusable]
        in_memory = self._prefixes.match(keys)
        if len(keys) - in_memory.num_usable < _MIN_GAIN:
            return None
        return in_memory


def _with_longer_branch(store: DiskStore, keys: Keys, file: SpanFile) -> SpanFile:
    """Add the next file's keys to a branch that is too short to show a near miss."""
    if not 0 < len(file.branch) < MIN_TOKENS <= len(keys) - file.end:
        return file
    stored = np.concatenate([keys[: file.end], np.array(file.branch, keys.dtype)])
    return file._replace(branch=file.branch + store.keys_after(stored))


def _read(
    store: DiskStore,
    keys: Keys,
    files: list[SpanFile],
    usable: int,
    matched: int,
    needs_snapshot: bool,
) -> _Fetched | None:
    if files[-1].end <= usable:
        return None
    length = files[-1].end
    snapshot = None
    if needs_snapshot:
        snapshots = store.snapshots(keys[:length])
        length = max(snapshots, default=0)
        if length <= usable:
            return None
        snapshot = store.read_snapshot(snapshots[length])
        store.touch([snapshots[length]])
        if snapshot is None:
            return None
    pieces: list[Piece] = []
    for file in files:
        if file.end <= min(matched, length - 1) or file.start >= length:
            continue
        piece = store.read_span(file, keys)
        if piece is not None:
            pieces.append(piece)
        elif pieces and not needs_snapshot:
            # This file is damaged or gone, but the tokens before it are still of use.
            return _Fetched(file.start, pieces, None)
        else:
            return None
    return _Fetched(length, pieces, snapshot)
