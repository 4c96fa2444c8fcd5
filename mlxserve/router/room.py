"""The eviction policy: which models are unloaded to make room for another."""

from collections.abc import Sequence
from typing import Protocol, TypeVar


class Holder(Protocol):
    """What the policy needs to know of a model that holds weights."""

    last_used: float

    @property
    def footprint(self) -> int: ...

    @property
    def takes_slot(self) -> bool: ...

    @property
    def idle(self) -> bool: ...


H = TypeVar("H", bound=Holder)


def make_room(
    holders: Sequence[H], needed: int, memory: int, models_max: int | None
) -> list[H] | None:
    """Return the idle models to evict, least recently used first, or None if that is not enough.

    Nothing is evicted in vain, and a model that is alone always has room.
    """
    staying = list(holders)
    idle = sorted(
        (holder for holder in holders if holder.idle), key=lambda holder: holder.last_used
    )
    evicted: list[H] = []
    while staying:
        slots_full = models_max and sum(holder.takes_slot for holder in staying) >= models_max
        if not slots_full and needed + sum(holder.footprint for holder in staying) <= memory:
            break
        victim = next(
            (
                holder
                for holder in idle
                if holder in staying and (holder.takes_slot or not slots_full)
            ),
            None,
        )
        if victim is None:
            return None
        evicted.append(victim)
        staying.remove(victim)
    return evicted
