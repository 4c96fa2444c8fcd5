"""Holds a new sequence back while the disk is asked for its prompt. Decoding goes on meanwhile."""

from collections import deque
from concurrent.futures import Future, wait

from mlxserve.worker.disk.tier import MIN_TOKENS, DiskTier, Fetched
from mlxserve.worker.engine.prefix import PrefixCache
from mlxserve.worker.engine.sequence import Sequence

# With fewer tokens than this left to compute, the disk is not asked.
_MIN_GAIN = 16
# How long an engine with nothing else to do waits at a time, before it looks for commands.
_PATIENCE_SECONDS = 0.05


class Arrivals:
    def __init__(self, prefixes: PrefixCache, disk: DiskTier | None) -> None:
        self._prefixes = prefixes
        self._disk = disk
        self.waiting: deque[Sequence] = deque()
        # For the first that waits. One at a time, so a start that they share is read only once.
        self._fetch: Future[Fetched | None] | None = None

    def ready(self, idle: bool) -> list[Sequence]:
        ready: list[Sequence] = []
        while self.waiting:
            sequence = self.waiting[0]
            if fetch := self._fetch or self._ask(sequence):
                self._fetch = fetch
                wait([fetch], _PATIENCE_SECONDS if idle and not ready else 0)
                if not fetch.done():
                    break
                self._fetch = None
                if fetched := fetch.result():
                    keys = sequence.keys[: fetched.length]
                    # What it was to be joined to may have been evicted since.
                    if self._prefixes.match(keys)[1] >= fetched.pieces[0][0]:
                        self._prefixes.store(keys, fetched, 0, with_snapshot=True)
            ready.append(self.waiting.popleft())
        return ready

    def _ask(self, sequence: Sequence) -> Future[Fetched | None] | None:
        if self._disk is None or sequence.finished or sequence.prompt_length < MIN_TOKENS:
            return None
        keys = sequence.keys[:-1]
        usable, matched = self._prefixes.match(keys)
        if len(keys) - usable < _MIN_GAIN:
            return None
        return self._disk.fetch(keys, usable, matched, self._prefixes.needs_snapshots)
