"""Holds a new sequence back while the disk is asked for its prompt. Decoding goes on meanwhile."""

import logging
import time
from collections import deque
from concurrent.futures import Future, wait

from mlxserve.core.errors import describe
from mlxserve.worker.generate.kv_cache.disk.tier import MIN_TOKENS, DiskTier, Fetched
from mlxserve.worker.generate.kv_cache.prefix import PrefixCache
from mlxserve.worker.generate.sequence import Sequence

log = logging.getLogger(__name__)

# A disk that has not answered by then is a miss.
_LONGEST_SECONDS = 30.0
# With fewer tokens than this left to compute, the disk is not asked.
_MIN_GAIN = 16
# How long an engine with nothing else to do waits at a time, before it looks for commands.
_PATIENCE_SECONDS = 0.05


class DiskPrefetcher:
    def __init__(self, prefixes: PrefixCache, disk: DiskTier | None) -> None:
        self._prefixes = prefixes
        self._disk = disk
        self.waiting: deque[Sequence] = deque()
        # For the first that waits. One at a time, so a start that they share is read only once.
        self._fetch: Future[Fetched | None] | None = None
        self._deadline = 0.0

    def add(self, sequence: Sequence) -> bool:
        """Whether it has to wait."""
        if waits := self._shortfall(sequence) is not None:
            self.waiting.append(sequence)
        return waits

    def ready(self, idle: bool) -> list[Sequence]:
        ready: list[Sequence] = []
        while self.waiting:
            sequence = self.waiting[0]
            if self._fetch is None and self._disk and (counts := self._shortfall(sequence)):
                snapshots = self._prefixes.needs_snapshots
                self._fetch = self._disk.fetch(
                    sequence.keys[: sequence.reusable], *counts, snapshots
                )
                self._deadline = time.monotonic() + _LONGEST_SECONDS
            if fetch := self._fetch:
                wait([fetch], _PATIENCE_SECONDS if idle and not ready else 0)
                if not (fetch.done() or sequence.finished or time.monotonic() > self._deadline):
                    break
                self._fetch = None
                if not fetch.cancel() and fetch.done() and (fetched := fetch.result()):
                    self._adopt(sequence.keys[: fetched.length], fetched)
            ready.append(self.waiting.popleft())
        return ready

    def _adopt(self, keys: list[int], fetched: Fetched) -> None:
        # What it was to be joined to may have been evicted since.
        if self._prefixes.match(keys)[1] >= fetched.pieces[0][0]:
            try:
                self._prefixes.store(keys, fetched, 0, with_snapshot=True)
            except Exception as error:
                log.warning("An entry of the disk cache could not be used (%s)", describe(error))
                self._prefixes.clear()

    def _shortfall(self, sequence: Sequence) -> tuple[int, int] | None:
        """What is in memory, as `match` counts it, if the disk might have enough more."""
        if self._disk is None or sequence.finished or sequence.prompt_length < MIN_TOKENS:
            return None
        keys = sequence.keys[: sequence.reusable]
        usable, matched = self._prefixes.match(keys)
        return (usable, matched) if len(keys) - usable >= _MIN_GAIN else None
