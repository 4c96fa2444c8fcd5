"""Server-sent events."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from starlette.types import Receive, Scope, Send

from mlxserve.api.http import error_body, error_response
from mlxserve.core.errors import ServeError

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def data(content: Any) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


class EventStream:
    """The status waits for the first frame. An error before it is a status; after it, an event."""

    def __init__(self, frames: AsyncGenerator[bytes, None]) -> None:
        self._frames = frames

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        opened, last = False, b""
        try:
            async with contextlib.aclosing(self._frames) as frames:
                async for frame in frames:
                    if not opened:
                        await send(
                            {"type": "http.response.start", "status": 200, "headers": _HEADERS}
                        )
                        opened = True
                    await send({"type": "http.response.body", "body": frame, "more_body": True})
        except ServeError as error:
            if not opened:
                await error_response(error)(scope, receive, send)
                return
            last = data(error_body(error))
        await send({"type": "http.response.body", "body": last})
