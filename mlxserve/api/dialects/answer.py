"""Turns a request's events into an HTTP response in any dialect, streamed or whole."""

import contextlib
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from starlette.types import ASGIApp

from mlxserve.api.server import sse
from mlxserve.api.server.http import json_response
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.events import Event, Heartbeat, Started
from mlxserve.protocol.notices import notices_field

Json = dict[str, Any]

KEEP_ALIVE_SECONDS = 5.0


class Writer(ABC):
    """Translates one request's events into a dialect. A whole reply is its stream, collected."""

    media_type = sse.MEDIA_TYPE
    last_frame = b""
    # Whether the status and headers are sent once the engine has the request, with no chunk yet.
    opens_at_start = False
    # If so, nobody will ask for the whole reply, and log-probabilities need not be kept for it.
    is_streamed = False

    def frame(self, chunk: Json) -> bytes:
        """Encode a chunk for the wire."""
        return sse.typed(chunk)

    @abstractmethod
    def take(self, event: Event) -> list[Json]:
        """Record an event, and return the chunks that a stream sends for it."""

    @abstractmethod
    def failure(self, error: ServeError) -> Json:
        """Return the chunk that ends a failed stream."""

    @abstractmethod
    def whole(self) -> Json | list[Json]:
        """Return the complete reply, after the last event."""


async def answer(events: AsyncGenerator[Event, None], writer: Writer, stream: bool) -> ASGIApp:
    """Respond with a stream of the writer's chunks, or with its whole reply.

    The request's notices are in the whole reply, or in the stream's first chunk.
    """
    if stream:
        writer.is_streamed = True
        frames, kind = _frames(events, writer), writer.media_type
        return sse.EventStream(frames, lambda error: writer.frame(writer.failure(error)), kind)
    await collect(events, writer)
    return json_response(writer.whole())


async def collect(events: AsyncGenerator[Event, None], writer: Writer) -> None:
    """Give the writer every event, so that its whole reply is ready."""
    async with contextlib.aclosing(events):
        async for event in events:
            writer.take(event)


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def parsed_arguments(arguments: str) -> Json:
    """Parse a call's arguments. Those that were cut off give an empty object."""
    try:
        return msgspec.json.decode(arguments, type=Json)
    except msgspec.DecodeError:
        return {}


def page_ends(page: list[Json], has_more: bool) -> Json:
    """Return the fields with which a client asks for a list's next page."""
    first, last = (page[0]["id"], page[-1]["id"]) if page else (None, None)
    return {"first_id": first, "last_id": last, "has_more": has_more}


async def _frames(
    events: AsyncGenerator[Event, None], writer: Writer
) -> AsyncGenerator[bytes, None]:
    """Encode the events, with a keep-alive whenever nothing has been sent for a while.

    Events alone do not show that: a writer may keep many back, as Ollama's does a tool call.
    """
    is_first, last_sent = True, 0.0
    async with contextlib.aclosing(events):
        async for event in events:
            # The count starts at the first event, so that a load that soon fails gets its status.
            last_sent = last_sent or time.monotonic()
            chunks = [] if isinstance(event, Heartbeat) else writer.take(event)
            if not chunks and time.monotonic() - last_sent >= KEEP_ALIVE_SECONDS:
                chunks = writer.take(Heartbeat())
            if chunks:
                last_sent = time.monotonic()
            if chunks and is_first:
                chunks[0], is_first = chunks[0] | notices_field(), False
            if chunks or (writer.opens_at_start and isinstance(event, Started)):
                yield b"".join(map(writer.frame, chunks))
    yield writer.last_frame
