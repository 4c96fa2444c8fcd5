"""One request's decoded media, and its share of the budget."""

import asyncio
from dataclasses import dataclass, field

from mlxserve.media.budget import Budget
from mlxserve.media.pool import CancelToken


@dataclass
class Job:
    budget: Budget
    age: int
    token: CancelToken = field(default_factory=CancelToken)
    # Each picture's RGB bytes and each sound's samples, by digest.
    content: dict[bytes, bytes | memoryview] = field(default_factory=dict)
    # Its downloads run side by side, and the budget takes one wish from it at a time.
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def held(self) -> int:
        return self.budget.held_by(self.age)

    async def reserve(self, size: int) -> None:
        async with self._turn:
            await self.budget.grow(self.age, size)

    def shrink_to(self, size: int) -> None:
        self.budget.shrink_to(self.age, size)

    def close(self) -> None:
        self.content.clear()
        self.shrink_to(0)
