"""Tells a worker that is stuck from one that is slow.

Time is counted in the front's own ticks, and not by a clock. So the Mac's sleep, or a front that
was itself stopped, adds one tick and no more.
"""

import contextlib
from collections.abc import Hashable

TICK_SECONDS = 0.5
# A step that is visibly computing gets this many times as long. A load gets as long as it takes.
_PATIENCE = 5
_BUSY_SHARE = 0.02
_GROWTH_BYTES = 2**18


class Watchdog:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        # What the worker owes, each with the ticks for which it has. Only its answers clear
        # these: clients that give up must not hide that it is stuck.
        self._owed: dict[Hashable, int] = {}
        self._loads: set[Hashable] = set()
        self._still = 0
        self._usage = (0.0, 0)

    def expect(self, what: Hashable, is_load: bool = False) -> None:
        self._owed.setdefault(what, 0)
        if is_load:
            self._loads.add(what)

    def receive(self, what: Hashable) -> None:
        self._still = 0
        self._owed.pop(what, None)
        self._loads.discard(what)

    def excuse(self, but: Hashable) -> None:
        """It has answered one thing, so the others in that queue were only waiting their turn."""
        self._owed = {what: ticks if what == but else 0 for what, ticks in self._owed.items()}

    def tick(self, timeout: float) -> bool:
        """Whether it is stuck."""
        self._still = 0 if not self._owed or self._has_worked() else self._still + 1
        self._owed = {what: ticks + 1 for what, ticks in self._owed.items()}
        longest = 0 if self._loads else max(self._owed.values(), default=0)
        return max(self._still, longest / _PATIENCE) * TICK_SECONDS > timeout

    def _has_worked(self) -> bool:
        """Reading weights from a slow disk takes next to no CPU time, but memory grows."""
        import psutil

        seconds, size = self._usage
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._pid)
            self._usage = sum(process.cpu_times()[:2]), process.memory_info().rss
        computed = self._usage[0] - seconds > _BUSY_SHARE * TICK_SECONDS
        return computed or self._usage[1] - size > _GROWTH_BYTES
