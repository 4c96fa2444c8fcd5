"""Detects a stalled worker, and tells it from one that is only slow.

Time is counted in the front's own ticks, and not by a clock. So the Mac's sleep, or a front that
was itself stopped, adds one tick and no more.
"""

import contextlib
import ctypes
import sys
from collections.abc import Hashable

TICK_SECONDS = 0.5
# Stands for the engine's next report, among the channels that are owed an answer.
ENGINE_REPORT = "report"
# A step that is visibly computing gets this many times as long. A load gets as long as it takes.
_BUSY_TIMEOUT_FACTOR = 5
# Either this share of a core or this much growth in memory, within a tick, counts as progress.
_BUSY_CPU_SHARE = 0.02
_GROWTH_BYTES = 2**18
_RUSAGE_INFO_V0 = 0


class Watchdog:
    """Tracks the answers that one worker owes, and whether its process is doing anything."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        # The ticks for which each answer has been awaited. Only the worker's answers clear
        # these: clients that give up must not hide that it has stalled.
        self._pending: dict[Hashable, int] = {}
        self._loads: set[Hashable] = set()
        self._idle_ticks = 0
        self._usage = (0.0, 0)

    def expect(self, key: Hashable, is_load: bool = False) -> None:
        """Start waiting for an answer."""
        self._pending.setdefault(key, 0)
        if is_load:
            self._loads.add(key)

    def receive(self, key: Hashable) -> None:
        """Stop waiting for an answer, since it has come.

        The commands that were sent later were only queued behind it, so their waits restart. An
        earlier one's goes on, or small requests that overtake it would hide that it is stuck.
        """
        self._idle_ticks = 0
        if key in self._pending and key != ENGINE_REPORT:
            order = list(self._pending)
            behind = order if key in self._loads else order[order.index(key) :]
            self._pending |= {other: 0 for other in behind if other != ENGINE_REPORT}
        self._pending.pop(key, None)
        self._loads.discard(key)

    def tick(self, timeout: float) -> bool:
        """Advance by one tick, and return whether the worker has stalled."""
        self._idle_ticks = 0 if not self._pending or self._made_progress() else self._idle_ticks + 1
        self._pending = {key: ticks + 1 for key, ticks in self._pending.items()}
        longest = 0 if self._loads else max(self._pending.values(), default=0)
        return max(self._idle_ticks, longest / _BUSY_TIMEOUT_FACTOR) * TICK_SECONDS > timeout

    def _made_progress(self) -> bool:
        """Whether the process has used the CPU or grown since the last look.

        Growth counts because reading weights from a slow disk, or waiting for the GPU, takes
        almost no CPU time.
        """
        import psutil

        seconds, size = self._usage
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._pid)
            footprint = _physical_footprint(self._pid) or process.memory_info().rss
            self._usage = sum(process.cpu_times()[:2]), footprint
        computed = self._usage[0] - seconds > _BUSY_CPU_SHARE * TICK_SECONDS
        return computed or self._usage[1] - size > _GROWTH_BYTES


class _ResourceUsage(ctypes.Structure):
    """macOS's `rusage_info_v0`, from <sys/resource.h>."""

    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("times_wakeups_and_other_sizes", ctypes.c_uint64 * 7),
        ("phys_footprint", ctypes.c_uint64),
        ("start_and_exit_times", ctypes.c_uint64 * 2),
    )


def _physical_footprint(pid: int) -> int | None:
    """A process's memory as Activity Monitor shows it, or None where there is no such figure.

    Unlike the resident size, it includes Metal's buffers: the weights and the KV cache.
    """
    usage, on_mac = _ResourceUsage(), sys.platform == "darwin"
    if on_mac and ctypes.CDLL(None).proc_pid_rusage(pid, _RUSAGE_INFO_V0, ctypes.byref(usage)) == 0:
        return int(usage.phys_footprint)
    return None
