"""Decides which models make way for another."""

from collections.abc import Sequence
from typing import Protocol, TypeVar


class Holder(Protocol):
    last_used: float

    @property
    def footprint(self) -> int: ...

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
    while staying and (
        (models_max and len(staying) >= models_max)
        or needed + sum(each.footprint for each in staying) > memory
    ):
        if not idle:
            return None
        evicted.append(idle.pop(0))
        staying.remove(evicted[-1])
    return evicted
