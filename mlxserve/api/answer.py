"""Answers a request in any dialect. A whole reply is only its stream, gathered."""

import contextlib
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import Any

from starlette.types import ASGIApp

from mlxserve.api import sse
from mlxserve.api.http import json_response
from mlxserve.core.errors import ServeError
from mlxserve.core.events import Event

Json = dict[str, Any]


class Writer(ABC):
    """Translates one request's events."""

    media_type = sse.MEDIA_TYPE
    last_frame = b""

    def frame(self, chunk: Json) -> bytes:
        return sse.typed(chunk)

    @abstractmethod
    def take(self, event: Event) -> list[Json]:
        """The chunks that a stream gets for it."""

    @abstractmethod
    def failure(self, error: ServeError) -> Json:
        """The chunk that ends a stream which has failed."""

    @abstractmethod
    def whole(self) -> Json:
        """The reply, once it has taken every event."""


async def answer(events: AsyncGenerator[Event, None], writer: Writer, stream: bool) -> ASGIApp:
    if stream:
        frames, kind = _frames(events, writer), writer.media_type
        return sse.EventStream(frames, lambda error: writer.frame(writer.failure(error)), kind)
    async with contextlib.aclosing(events):
        async for event in events:
            writer.take(event)
    return json_response(writer.whole())


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


async def _frames(
    events: AsyncGenerator[Event, None], writer: Writer
) -> AsyncGenerator[bytes, None]:
    async with contextlib.aclosing(events):
        async for event in events:
            if chunks := writer.take(event):
                yield b"".join(map(writer.frame, chunks))
    yield writer.last_frame
