"""The eviction policy: which models are unloaded, or give way, to make room for another."""

from collections.abc import Sequence
from typing import Protocol, TypeVar


class Holder(Protocol):
    """What the policy needs to know of a model that holds weights."""

    last_used: float

    @property
    def reserved_bytes(self) -> int: ...

    @property
    def takes_slot(self) -> bool: ...

    @property
    def idle(self) -> bool: ...

    @property
    def may_give_way(self) -> bool: ...


H = TypeVar("H", bound=Holder)


def make_room(
    holders: Sequence[H], needed: int, memory: int, models_max: int | None
) -> list[H] | None:
    """Return the idle models to evict, least recently used first, or None if that is not enough.

    Nothing is evicted in vain, and a model that is alone always has room.
    """
    staying = list(holders)
    evicted: list[H] = []
    while not _fits(staying, needed, memory, models_max):
        candidates = [holder for holder in staying if holder.idle]
        if _slots_full(staying, models_max):
            candidates = [holder for holder in candidates if holder.takes_slot]
        if not candidates:
            return None
        oldest = min(candidates, key=lambda holder: holder.last_used)
        evicted.append(oldest)
        staying.remove(oldest)
    return evicted


def must_give_way(
    holders: Sequence[H], needed: int, memory: int, models_max: int | None
) -> list[H]:
    """Return the models that must stop taking requests, when `make_room` finds no room.

    That is every one whose leaving would be enough, since any of them may be in a very long reply.
    Failing that it is the largest few, and none if even all would not be enough.
    """

    def fits_without(leaving: list[H]) -> bool:
        staying = [holder for holder in holders if holder not in leaving]
        return _fits(staying, needed, memory, models_max)

    able = [holder for holder in holders if holder.may_give_way]
    enough_alone = [holder for holder in able if fits_without([holder])]
    if enough_alone:
        return enough_alone
    able.sort(key=lambda holder: holder.reserved_bytes, reverse=True)
    for count in range(len(able) + 1):
        if fits_without(able[:count]):
            return able[:count]
    return []


def _fits(staying: Sequence[Holder], needed: int, memory: int, models_max: int | None) -> bool:
    taken = sum(holder.reserved_bytes for holder in staying)
    return not staying or (needed + taken <= memory and not _slots_full(staying, models_max))


def _slots_full(staying: Sequence[Holder], models_max: int | None) -> bool:
    return bool(models_max and sum(holder.takes_slot for holder in staying) >= models_max)
