"""Tells each chat model how much memory its caches may use, and responds to memory pressure."""

from collections.abc import Callable

from mlxserve.hub.checkpoint.footprint import PROCESS_BYTES
from mlxserve.router.residency.memory import MemoryNeed, apportion
from mlxserve.router.residency.pressure import Pressure
from mlxserve.router.residency.resident import Resident, State

# Under critical memory pressure, the ticks between one remedy and the next.
_CRITICAL_TICKS = 4


class CacheBudgets:
    """Shares out the memory that weights leave free.

    When memory is short, cached prefixes go first, then idle models, and then the newest sequences
    are preempted.
    """

    def __init__(
        self, holders: Callable[[], list[Resident]], evict_one: Callable[[], bool]
    ) -> None:
        self._holders = holders
        self._evict_one = evict_one
        self.pressure = Pressure.NONE
        self._critical_ticks = 0
        # What each prefix cache is trimmed to, for the first tick of a memory warning.
        self._prefix_limits: dict[Resident, int] = {}

    def tick(self, pressure: Pressure) -> None:
        """Take the system's memory pressure, for the next `share`."""
        begins = self.pressure is Pressure.NONE and pressure is Pressure.WARNING
        self._prefix_limits = {
            holder: holder.worker.stats.prefix_cache_bytes // 2
            for holder in self._holders()
            if begins and holder.state is State.LOADED
        }
        self.pressure = pressure
        self._critical_ticks = self._critical_ticks + 1 if pressure is Pressure.CRITICAL else 0
        # Each remedy gets time to show before the next is tried.
        if self._critical_ticks and not self._critical_ticks % _CRITICAL_TICKS:
            self._evict_one()

    def share(self, memory: int) -> None:
        """Fit the models' weights and caches into this many bytes."""
        while True:
            holders = self._holders()
            engines = [
                holder for holder in holders if holder.state is State.LOADED and holder.takes_slot
            ]
            needs = [
                MemoryNeed(*engine.worker.stats.need, self._prefix_limits.get(engine))
                for engine in engines
            ]
            pool = memory - sum(
                holder.opened.result().weight_bytes + PROCESS_BYTES for holder in holders
            )
            if sum(need.wanted for need in needs) <= pool or not self._evict_one():
                break
        can_evict = any(holder.idle for holder in holders)
        starved = self._critical_ticks > _CRITICAL_TICKS and not can_evict
        shares = apportion(0 if starved else pool, needs, self.pressure)
        for engine, share in zip(engines, shares, strict=True):
            engine.allow(share)
        if all(engine.within_allowance for engine in engines):
            for holder in holders:
                holder.others_shrunk.set()
