"""Decides which models make way for another."""

from collections.abc import Sequence
from typing import Protocol, TypeVar


class Holder(Protocol):
    last_used: float

    @property
    def footprint(self) -> int: ...

    @property
    def counted(self) -> bool: ...

    @property
    def idle(self) -> bool: ...


H = TypeVar("H", bound=Holder)


def make_room(
    holders: Sequence[H], needed: int, memory: int, models_max: int | None
) -> list[H] | None:
    """The idle models to evict, least recently used first, or None if it takes a busy one.

    Nothing is evicted in vain, and a model that is alone always has room.
    """
    staying = list(holders)
    idle = sorted((each for each in holders if each.idle), key=lambda each: each.last_used)
    evicted: list[H] = []
    while staying:
        crowded = models_max and sum(each.counted for each in staying) >= models_max
        if not crowded and needed + sum(each.footprint for each in staying) <= memory:
            break
        victim = next(
            (each for each in idle if each in staying and (each.counted or not crowded)), None
        )
        if victim is None:
            return None
        evicted.append(victim)
        staying.remove(victim)
    return evicted
