"""Writes finished sequences from the prefix cache to the disk, between the engine's steps.

A prompt is copied out one file at a time, from wherever its spans are by then. So the writing
thread never holds a buffer that the next turn will write to, and no second copy piles up. What the
prefix cache is about to evict is written first.
"""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxserve.engine.kv_cache.cache import Snapshot, Span
from mlxserve.engine.kv_cache.disk.convert import to_raw
from mlxserve.engine.kv_cache.disk.store import FILE_TOKENS, MIN_TOKENS, DiskStore, Keys
from mlxserve.engine.kv_cache.prefix import Evicted, PrefixCache
from mlxserve.models.arrays import arrays_in, bytes_in
from mlxserve.protocol.errors import describe

log = logging.getLogger(__name__)

# How long an engine with nothing else to do waits for a write, before it looks for commands.
_IDLE_SECONDS = 0.005
# A disk that takes longer over one file does not hold up an eviction.
_FLUSH_SECONDS = 5.0
# Between two snapshots lie spans of this many times their size.
_SNAPSHOT_SPACING = 2
_WRITTEN_AT_EXIT = 4


@dataclass
class _Save:
    """A prompt that the disk may not have whole yet."""

    keys: list[int]
    # The last position at which a later prompt is likely to resume.
    next_turn: int
    # Its latest job on the writing thread. That gives the tokens on disk, or None if it failed.
    job: Future[int | None] | None = None


@dataclass(eq=False)
class _DeferredSnapshot:
    """A conversation's last snapshot, which is too near the one before to be worth the disk's wear.

    It is written only when it is evicted, or when the worker stops.
    """

    keys: Keys
    snapshot: Snapshot


class DiskWriter:
    """The queue of prompts to save, and the thread that writes them."""

    def __init__(
        self,
        prefixes: PrefixCache,
        store: DiskStore,
        running: Callable[[], list[tuple[list[int], int]]],
    ) -> None:
        """`running` gives the keys and the `next_turn` of each sequence that has not ended."""
        self._prefixes = prefixes
        self._store = store
        self._running = running
        prefixes.before_eviction = self._before_eviction
        self._thread = ThreadPoolExecutor(1, "disk-writer")
        self._saves: deque[_Save] = deque()
        self._stalled: Future[int | None] | None = None
        # Only the writing thread uses this.
        self._deferred: list[_DeferredSnapshot] = []
        self._last_error = ""

    @property
    def busy(self) -> bool:
        return bool(self._saves)

    def save(self, keys: list[int], next_turn: int) -> None:
        """Queue a prompt that the prefix cache holds."""
        if len(keys) >= MIN_TOKENS:
            self._saves.append(_Save(keys, next_turn))

    def advance(self, idle: bool) -> None:
        """Hand the thread the next file, if it is ready for one."""
        if self._saves and idle:
            wait([self._current_job()], _IDLE_SECONDS)
        while self._saves:
            job = self._current_job()
            if not job.done():
                return
            save = self._saves[0]
            start = job.result()
            length = self._prefixes.match(save.keys).num_matched
            if start is None or length < MIN_TOKENS:
                self._saves.popleft()
            elif start < length:
                keys = save.keys[: min(start + FILE_TOKENS, length)]
                save.job = self._write_span(keys, start, self._prefixes.read(keys, start))
                return
            else:
                self._finish(self._saves.popleft(), length)

    def close(self) -> None:
        self._flush(len(self._saves))
        self._submit(lambda: self._write_deferred(self._deferred[::-1][:_WRITTEN_AT_EXIT]))
        self._thread.shutdown()

    def _current_job(self) -> Future[int | None]:
        """The first save's job. It begins by asking what the saves before it have left to do."""
        save = self._saves[0]
        if save.job is None:
            save.job = self._submit(lambda: self._store.length(self._store.keys(save.keys)))
        return save.job

    def _before_eviction(self, victims: list[Evicted]) -> None:
        """Write what the disk still needs of the entries that the prefix cache is about to drop."""
        snapshots = [victim for victim in victims if victim.snapshot is not None]
        if snapshots:
            # A running sequence can give its spans again when it ends, but not its snapshots.
            positions = {victim.start + len(victim.tokens) for victim in snapshots}
            for keys, next_turn in self._running():
                if next_turn in positions:
                    self.save(keys[:next_turn], next_turn)

        first_keys = {(victim.start, victim.tokens[0]) for victim in victims}
        num_to_flush = 0
        for count, save in enumerate(self._saves, start=1):
            if any(save.keys[start : start + 1] == [key] for start, key in first_keys):
                num_to_flush = count
        self._flush(num_to_flush)

        evicted_ids = {id(victim.snapshot) for victim in snapshots}

        def write_evicted() -> None:
            evicted = [entry for entry in self._deferred if id(entry.snapshot) in evicted_ids]
            self._write_deferred(evicted)

        if evicted_ids:
            self._submit(write_evicted)

    def _flush(self, count: int) -> None:
        """Wait until the first so many saves are on the disk, unless it has stalled."""
        num_later = len(self._saves) - count
        while len(self._saves) > num_later:
            job = self._current_job()
            stalled = self._stalled and not self._stalled.done()
            if wait([job], 0 if stalled else _FLUSH_SECONDS).done:
                self.advance(idle=False)
            else:
                self._stalled = job
                self._saves.popleft()

    def _write_span(self, keys: list[int], start: int, span: Span) -> Future[int | None]:
        def write() -> int:
            self._store.write_span(self._store.keys(keys), start, to_raw(span))
            self._last_error = ""
            return len(keys)

        mx.eval(arrays_in(span))
        return self._submit(write)

    def _finish(self, save: _Save, length: int) -> None:
        keys = save.keys[:length]
        snapshots = self._prefixes.snapshots(keys[: save.next_turn])
        token_bytes = bytes_in(self._prefixes.read(keys, length - 1)) if snapshots else 0
        mx.eval(arrays_in(snapshots))
        self._submit(lambda: self._write_snapshots(self._store.keys(keys), snapshots, token_bytes))

    def _write_snapshots(
        self, keys: Keys, snapshots: dict[int, Snapshot], token_bytes: int
    ) -> None:
        """Write some of a prompt's snapshots.

        One can outweigh thousands of tokens, so one for every turn would wear the disk.
        """
        self._store.touch([file.path for file in self._store.chain(keys)])
        if not snapshots:
            return
        written = self._store.snapshots(keys)
        self._store.touch(list(written.values())[:1] + list(written.values())[-1:])
        positions = list(written)
        for position, snapshot in snapshots.items():
            if token_bytes:
                gap = _SNAPSHOT_SPACING * bytes_in(snapshot) / token_bytes
            else:
                gap = position / 2
            if position >= MIN_TOKENS and all(abs(position - other) > gap for other in positions):
                self._store.write_snapshot(keys[:position], to_raw(snapshot))
                positions.append(position)
        # This turn's snapshot replaces any that an earlier turn of the conversation deferred.
        self._deferred = [entry for entry in self._deferred if not _starts_with(keys, entry.keys)]
        last = max(snapshots)
        if last not in positions:
            self._deferred.append(_DeferredSnapshot(keys[:last], snapshots[last]))

    def _write_deferred(self, chosen: list[_DeferredSnapshot]) -> None:
        self._deferred = [entry for entry in self._deferred if entry not in chosen]
        for entry in chosen:
            self._store.write_snapshot(entry.keys, to_raw(entry.snapshot))

    def _submit(self, job: Callable[[], int | None]) -> Future[int | None]:
        def run() -> int | None:
            try:
                return job()
            except Exception as error:
                cause = describe(error)
                if isinstance(error, OSError) and error.strerror:
                    cause = error.strerror
                # A full disk would otherwise be reported with every request.
                if cause != self._last_error:
                    log.warning("The disk cache could not be written: %s", cause)
                self._last_error = cause
                return None

        return self._thread.submit(run)


def _starts_with(keys: Keys, start: Keys) -> bool:
    return np.array_equal(keys[: len(start)], start)
