"""Retries a request once, on a fresh worker, if its worker died before it had any output."""

import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TypeVar

from mlxserve.protocol.events import Heartbeat, Progressed, Started
from mlxserve.protocol.parts import Sound
from mlxserve.protocol.transcription import Progress
from mlxserve.router.process.handle import WorkerLostError

T = TypeVar("T")

_NO_OUTPUT = Heartbeat | Progressed | Progress


async def retried(call: Callable[[], Awaitable[T]]) -> T:
    """Await `call`, and once more if its worker is lost."""
    try:
        return await call()
    except WorkerLostError:
        return await call()


async def retried_stream(start: Callable[[], AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    """Stream events, restarting once if the worker is lost before any output.

    The opening event is not repeated.
    """
    has_opened = has_output = False
    for is_last_try in (False, True):
        try:
            async with contextlib.aclosing(start()) as events:
                async for event in events:
                    if isinstance(event, Started | Sound):
                        if has_opened:
                            continue
                        has_opened = True
                    elif not has_output and not isinstance(event, _NO_OUTPUT):
                        has_output = True
                    yield event
            return
        except WorkerLostError:
            if has_output or is_last_try:
                raise
