"""Divides among the models the memory that their weights leave free. It holds no state."""

from collections.abc import Sequence
from typing import NamedTuple

from mlxserve.router.residency.pressure import Pressure

# How much of the spare memory prefix caches may take. A warning can last for hours on a Mac that
# holds a large model, so caching goes on under one.
_SPARE_SHARE = {Pressure.NONE: 1.0, Pressure.WARNING: 0.5, Pressure.CRITICAL: 0.0}


class MemoryNeed(NamedTuple):
    """The KV cache memory that one model's sequences need."""

    # Bytes for its oldest sequence alone, and for all that it could run at once.
    least: int = 0
    wanted: int = 0
    # When that oldest sequence arrived.
    since: float = 0.0
    # The most that its prefix cache may keep, however much is spare.
    prefix_limit: int | None = None


def apportion(pool: int, needs: Sequence[MemoryNeed], pressure: Pressure) -> list[int]:
    """Return each model's share of `pool` bytes.

    Each model's oldest sequence is served first, then the other sequences, and the prefix caches
    get what is left, or less under memory pressure. The oldest of all gets its memory even beyond
    the pool, so that something always finishes.
    """
    oldest_first = sorted(range(len(needs)), key=lambda index: needs[index].since)
    shares = [0] * len(needs)
    free = pool
    for index in oldest_first:
        if needs[index].least <= free or not any(shares):
            shares[index] = needs[index].least
            free -= shares[index]
    for index in oldest_first:
        if shares[index]:
            extra = max(min(needs[index].wanted - shares[index], free), 0)
            shares[index] += extra
            free -= extra
    spare_each = int(max(free, 0) * _SPARE_SHARE[pressure]) // max(len(needs), 1)
    for index, need in enumerate(needs):
        if need.prefix_limit is None:
            shares[index] += spare_each
        else:
            shares[index] += min(spare_each, need.prefix_limit)
    return shares
