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
from mlxserve.protocol.notices import notices, notices_field

Json = dict[str, Any]

KEEP_ALIVE_SECONDS = 5.0


class Writer(ABC):
    """Translates one request's events into a dialect. A whole reply is its stream, collected."""

    media_type = sse.MEDIA_TYPE
    last_frame = b""
    # Whether the status and headers are sent once the engine has the request, with no chunk yet.
    opens_at_start = False
    # Nobody asks for the whole reply of a stream, so its log-probabilities need not be kept.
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

    The request's notices are in the whole reply, or in the stream's first chunk. If a keep-alive
    has gone ahead of some, they are in the next.
    """
    if stream:
        writer.is_streamed = True

        def failure_frame(error: ServeError) -> bytes:
            return writer.frame(writer.failure(error))

        return sse.EventStream(_frames(events, writer), failure_frame, writer.media_type)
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
    if not page:
        return {"first_id": None, "last_id": None, "has_more": has_more}
    return {"first_id": page[0]["id"], "last_id": page[-1]["id"], "has_more": has_more}


async def _frames(
    events: AsyncGenerator[Event, None], writer: Writer
) -> AsyncGenerator[bytes, None]:
    """Encode the events, with a keep-alive whenever nothing has been sent for a while.

    Events can arrive while nothing is sent: Ollama's writer holds a tool call until it is whole.
    """
    has_started = has_sent_chunk = has_sent_notices = False
    num_notices = 0
    last_sent = None
    async with contextlib.aclosing(events):
        async for event in events:
            chunks = []
            if not isinstance(event, Heartbeat):
                chunks = writer.take(event)
                has_started = has_started or isinstance(event, Started)
            elif not (event.opens_stream or has_started or has_sent_chunk):
                continue
            # The count starts at the first event, so that a load that soon fails gets its status.
            if last_sent is None:
                last_sent = time.monotonic()
            if not chunks and time.monotonic() - last_sent >= KEEP_ALIVE_SECONDS:
                chunks = writer.take(Heartbeat())
            if chunks:
                if not has_sent_notices:
                    chunks[0] = chunks[0] | notices_field(start=num_notices)
                    # There are no more once the engine has the request.
                    num_notices, has_sent_notices = len(notices()), has_started
                has_sent_chunk = True
                last_sent = time.monotonic()
                yield b"".join(map(writer.frame, chunks))
            elif writer.opens_at_start and isinstance(event, Started):
                # An empty frame sends the status and the headers.
                yield b""
    yield writer.last_frame
