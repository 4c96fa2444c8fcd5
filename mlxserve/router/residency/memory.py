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
    order = sorted(range(len(needs)), key=lambda index: needs[index].since)
    shares, left = [0] * len(needs), pool
    for index in order:
        if needs[index].least <= left or not any(shares):
            shares[index] = needs[index].least
            left -= shares[index]
    for index in order:
        if shares[index]:
            more = max(min(needs[index].wanted - shares[index], left), 0)
            shares[index] += more
            left -= more
    spare = int(max(left, 0) * _SPARE_SHARE[pressure]) // max(len(needs), 1)
    return [
        share + (spare if need.prefix_limit is None else min(spare, need.prefix_limit))
        for share, need in zip(shares, needs, strict=True)
    ]
