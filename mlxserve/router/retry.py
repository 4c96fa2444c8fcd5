"""A second try, on a fresh worker, for a request that had nothing to show when its worker died."""

import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TypeVar

from mlxserve.core.events import Heartbeat, Started
from mlxserve.core.parts import Sound
from mlxserve.core.speech import Progress
from mlxserve.router.handle import WorkerLostError

T = TypeVar("T")


async def retried(call: Callable[[], Awaitable[T]]) -> T:
    try:
        return await call()
    except WorkerLostError:
        return await call()


async def retried_stream(start: Callable[[], AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    opened = False
    for last_try in (False, True):
        spoke = False
        try:
            async with contextlib.aclosing(start()) as events:
                async for event in events:
                    opening = isinstance(event, Started | Sound)
                    spoke |= not opening and not isinstance(event, Heartbeat | Progress)
                    if not (opening and opened):
                        yield event
                    opened |= opening
            return
        except WorkerLostError:
            if spoke or last_try:
                raise
