"""Detects a stalled worker, and tells it from one that is only slow.

Time is counted in the front's own ticks, and not by a clock. So the Mac's sleep, or a front that
was itself stopped, adds one tick and no more.
"""

import ctypes
import sys
from collections.abc import Hashable
from typing import NamedTuple

TICK_SECONDS = 0.5
# Stands for the engine's next report, among the channels that are owed an answer.
ENGINE_REPORT = "report"
# A step that is visibly computing gets this many times as long. A load gets as long as it takes.
_BUSY_TIMEOUT_FACTOR = 5
# Either this share of a core or this much growth in memory, within a tick, counts as progress.
_BUSY_CPU_SHARE = 0.02
_GROWTH_BYTES = 2**18
_RUSAGE_INFO_V0 = 0


class Usage(NamedTuple):
    """What a process has used so far."""

    cpu_seconds: float
    memory_bytes: int


class Watchdog:
    """Tracks the answers that one worker owes, and whether its process is doing anything."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        # The ticks for which each answer has been awaited. Only the worker's answers clear
        # these: clients that give up must not hide that it has stalled.
        self._pending: dict[Hashable, int] = {}
        self._loads: set[Hashable] = set()
        self._idle_ticks = 0
        self._usage = Usage(0.0, 0)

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
            queued_behind = list(self._pending)
            if key not in self._loads:
                queued_behind = queued_behind[queued_behind.index(key) :]
            for other in queued_behind:
                if other != ENGINE_REPORT:
                    self._pending[other] = 0
        self._pending.pop(key, None)
        self._loads.discard(key)

    def tick(self, timeout: float) -> bool:
        """Advance by one tick, and return whether the worker has stalled."""
        if self._pending and not self._made_progress():
            self._idle_ticks += 1
        else:
            self._idle_ticks = 0
        for key in self._pending:
            self._pending[key] += 1

        if self._idle_ticks * TICK_SECONDS > timeout:
            return True
        if self._loads:
            return False
        longest_wait = max(self._pending.values(), default=0) * TICK_SECONDS
        return longest_wait > _BUSY_TIMEOUT_FACTOR * timeout

    def _made_progress(self) -> bool:
        """Whether the process has used the CPU or grown since the last look.

        Growth counts because reading weights from a slow disk, or waiting for the GPU, takes
        almost no CPU time.
        """
        before = self._usage
        self._usage = read_usage(self._pid) or before
        cpu_seconds = self._usage.cpu_seconds - before.cpu_seconds
        growth_bytes = self._usage.memory_bytes - before.memory_bytes
        return cpu_seconds > _BUSY_CPU_SHARE * TICK_SECONDS or growth_bytes > _GROWTH_BYTES


def read_usage(pid: int) -> Usage | None:
    """Return a process's usage, or None if it has ended."""
    import psutil

    try:
        process = psutil.Process(pid)
        times = process.cpu_times()
        memory_bytes = _physical_footprint(pid) or process.memory_info().rss
    except psutil.Error:
        return None
    return Usage(times.user + times.system, memory_bytes)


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
    if sys.platform != "darwin":
        return None
    usage = _ResourceUsage()
    if ctypes.CDLL(None).proc_pid_rusage(pid, _RUSAGE_INFO_V0, ctypes.byref(usage)) != 0:
        return None
    return int(usage.phys_footprint)
