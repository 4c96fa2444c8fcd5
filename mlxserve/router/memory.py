"""Shares among the models what their weights leave of the memory limit. It holds no state."""

from collections.abc import Sequence
from typing import NamedTuple


class Need(NamedTuple):
    # For its oldest sequence alone, and for all that it could run at once.
    least: int = 0
    wanted: int = 0
    # When that oldest sequence came.
    since: float = 0.0


def apportion(pool: int, needs: Sequence[Need], caching: bool = True) -> list[int]:
    """Oldest sequences first, then the other sequences, and cached prefixes get what is left.

    The oldest of all gets its room even beyond the pool, so that something always finishes.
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
