"""Divides among the models the memory that their weights leave free. It holds no state."""

from collections.abc import Sequence
from typing import NamedTuple


class MemoryNeed(NamedTuple):
    """The KV cache memory that one model's sequences need."""

    # Bytes for its oldest sequence alone, and for all that it could run at once.
    least: int = 0
    wanted: int = 0
    # When that oldest sequence arrived.
    since: float = 0.0


def apportion(pool: int, needs: Sequence[MemoryNeed], caching: bool = True) -> list[int]:
    """Return each model's share of `pool` bytes.

    Each model's oldest sequence is served first, then the other sequences, and the prefix caches
    get what is left. The oldest of all gets its memory even beyond the pool, so that something
    always finishes.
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
    spare = max(left, 0) // len(needs) if caching and needs else 0
    return [share + spare for share in shares]
