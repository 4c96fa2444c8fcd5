"""One request's decoded media, and its share of the budget."""

import asyncio
from dataclasses import dataclass, field

from mlxserve.media.budget import MediaBudget
from mlxserve.media.pool import CancelToken


@dataclass
class MediaJob:
    """Holds a request's decoded media and its reserved memory, until it is closed."""

    budget: MediaBudget
    ticket: int
    token: CancelToken = field(default_factory=CancelToken)
    # Each image's RGB bytes and each recording's samples, by digest.
    content: dict[bytes, bytes | memoryview] = field(default_factory=dict)
    # Its downloads run concurrently, but the budget takes one reservation from it at a time.
    _reserving: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def held(self) -> int:
        return self.budget.held_by(self.ticket)

    async def reserve(self, size: int) -> None:
        async with self._reserving:
            await self.budget.grow(self.ticket, size)

    def shrink_to(self, size: int) -> None:
        self.budget.shrink_to(self.ticket, size)

    def close(self) -> None:
        self.content.clear()
        self.shrink_to(0)
