"""Server-sent events, and the streamed response that carries them or any other frames."""

import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any

import msgspec
from starlette.types import Receive, Scope, Send

from mlxserve.api.server.http import error_body, mid_stream_error
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.notices import notices_header
from mlxserve.router.record import current_record

MEDIA_TYPE = b"text/event-stream; charset=utf-8"
# Where a request's scope has its stream's `failure`, for whoever ends the stream from outside.
ENCODE_FAILURE = "mlxserve.encode_failure"
_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


def data(content: Any) -> bytes:
    """Encode a server-sent event that has only data."""
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


def typed(content: dict[str, Any]) -> bytes:
    """Encode a server-sent event, named after its `type` if any, as Anthropic's clients need."""
    name = f"event: {content['type']}\n".encode() if "type" in content else b""
    return name + data(content)


class EventStream:
    """A streamed response whose status is not sent until its first frame.

    An error before that is raised, so it gets a real status. A later one is sent as the last frame.
    With no `failure` to encode it, the connection is cut, so that the body does not look complete.
    """

    def __init__(
        self,
        frames: AsyncGenerator[bytes, None],
        failure: Callable[[ServeError], bytes] | None = lambda error: data(error_body(error)),
        media_type: bytes = MEDIA_TYPE,
    ) -> None:
        self._media_type = media_type
        self._frames = frames
        self._failure = failure

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[ENCODE_FAILURE] = self._failure
        opened = False
        last = b""
        try:
            async with contextlib.aclosing(self._frames) as frames, current_record().cancellable():
                async for frame in frames:
                    if not opened:
                        await send(self._start())
                        opened = True
                    await send({"type": "http.response.body", "body": frame, "more_body": True})
        except Exception as error:
            if not opened:
                raise
            failure = mid_stream_error(error, scope["path"])
            if self._failure is None:
                return
            last = self._failure(failure)
        await send({"type": "http.response.body", "body": last})

    def _start(self) -> dict[str, Any]:
        headers = [(b"content-type", self._media_type), *_HEADERS]
        # Other streams have their notices in their first event.
        if self._media_type.startswith(b"audio/"):
            headers += [(name.encode(), text.encode()) for name, text in notices_header().items()]
        return {"type": "http.response.start", "status": 200, "headers": headers}
