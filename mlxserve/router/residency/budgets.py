"""Tells each chat model how much memory its caches may use, and responds to memory pressure."""

from collections.abc import Callable

from mlxserve.router.residency.memory import MemoryNeed, apportion
from mlxserve.router.residency.pressure import Pressure
from mlxserve.router.residency.resident import Resident, State

# Under critical memory pressure, the ticks between one remedy and the next.
_CRITICAL_TICKS = 4


class CacheBudgets:
    """Shares out the memory that weights leave free.

    When memory is short, cached prefixes go first, then idle models, and then the newest sequences
    are preempted. A sequence is oversized if it alone needs more than the weights leave. The other
    models then give way to it, as they do to a load.
    """

    def __init__(
        self, holders: Callable[[], list[Resident]], evict_one: Callable[[], bool]
    ) -> None:
        self._holders = holders
        self._evict_one = evict_one
        self.pressure = Pressure.NONE
        # The models that must take no new requests, until an oversized sequence has its room.
        self.giving_way: list[Resident] = []
        self._critical_ticks = 0
        # What each prefix cache is trimmed to, for the first tick of a memory warning.
        self._prefix_limits: dict[Resident, int] = {}

    def tick(self, pressure: Pressure) -> None:
        """Take the system's memory pressure, for the next `share`."""
        self._prefix_limits = {}
        if self.pressure is Pressure.NONE and pressure is Pressure.WARNING:
            for holder in self._holders():
                if holder.state is State.LOADED:
                    self._prefix_limits[holder] = holder.worker.stats.prefix_cache_bytes // 2
        self.pressure = pressure
        if pressure is not Pressure.CRITICAL:
            self._critical_ticks = 0
            return
        self._critical_ticks += 1
        # Each remedy gets time to take effect before the next is tried.
        if self._critical_ticks % _CRITICAL_TICKS == 0:
            self._evict_one()

    def share(self, memory: int) -> None:
        """Fit the models' weights and caches into this many bytes."""
        pool, needs = self._pool_and_needs(memory)
        while sum(need.wanted for need in needs.values()) > pool and self._evict_one():
            pool, needs = self._pool_and_needs(memory)

        holders = self._holders()
        oversized = [model for model, need in needs.items() if need.least > max(pool, 0)]
        oversized.sort(key=lambda model: needs[model].since)
        self.giving_way = _giving_way(holders, oversized)
        for model in _held_back(holders, oversized):
            needs[model] = needs[model]._replace(least=0, wanted=0)

        can_evict = any(holder.idle for holder in holders)
        if self._critical_ticks > _CRITICAL_TICKS and not can_evict:
            # The last remedy: preempt every sequence but the oldest.
            pool = 0
        shares = apportion(pool, list(needs.values()), self.pressure)
        for model, share in zip(needs, shares, strict=True):
            model.allow(share)

        # A load that was granted room starts only once the others really keep to their shares.
        over_limit = any(model.has_cache_memory.is_set() for model in oversized)
        if not over_limit and all(model.within_allowance for model in needs):
            for holder in holders:
                holder.others_shrunk.set()

    def _pool_and_needs(self, memory: int) -> tuple[int, dict[Resident, MemoryNeed]]:
        """The bytes that all weights leave free, and what each loaded chat model needs of them."""
        holders = self._holders()
        needs = {
            holder: MemoryNeed(*holder.worker.stats.need, self._prefix_limits.get(holder))
            for holder in holders
            if holder.state is State.LOADED and holder.takes_slot
        }
        return memory - sum(holder.fixed_bytes for holder in holders), needs


def _giving_way(holders: list[Resident], oversized: list[Resident]) -> list[Resident]:
    """The models that give way to the first of those that have an oversized sequence."""
    if not oversized:
        return []
    return [holder for holder in holders if holder is not oversized[0] and holder.may_give_way]


def _held_back(holders: list[Resident], oversized: list[Resident]) -> list[Resident]:
    """The models whose oversized sequence waits for another model to finish and be evicted.

    None waits for a pinned model, or for one that is waiting too, since those would never leave.
    One that is running goes on, since all of it would have to be computed again.
    """
    if all(holder.pinned or holder in oversized for holder in holders):
        return []
    return [model for model in oversized if not model.worker.stats.running]
