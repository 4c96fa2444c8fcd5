"""Ends an HTTP request or a WebSocket whose key is revoked, in a way that its client can read."""

import contextlib
from collections.abc import Callable

import msgspec
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlxserve.api.server.http import error_body, mid_stream_error
from mlxserve.api.server.key import until_revoked
from mlxserve.api.server.sse import ENCODE_FAILURE
from mlxserve.protocol.errors import ServeError, drop_tracebacks
from mlxserve.settings.keys import Key
from mlxserve.settings.sources import Config

_POLICY_VIOLATION = 1008


class Revocable:
    """ASGI middleware for one request, which runs only for as long as its key is valid."""

    def __init__(
        self,
        app: ASGIApp,
        config: Config,
        key: Key,
        refusal: Callable[[ServeError, str], ASGIApp],
    ) -> None:
        self._app = app
        self._config = config
        self._key = key
        self._refusal = refusal
        self._has_begun = False
        self._has_ended = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_record(message: Message) -> None:
            await send(message)
            self._has_begun = True
            is_last_body = "body" in message and not message.get("more_body")
            self._has_ended = is_last_body or message["type"] == "websocket.close"

        try:
            async with until_revoked(self._config, self._key):
                await self._app(scope, receive, send_and_record)
        except ServeError as error:
            drop_tracebacks(error)
            if not self._has_begun:
                await self._refusal(error, scope["path"])(scope, receive, send)
            elif not self._has_ended:
                await _interrupt(mid_stream_error(error, scope["path"]), scope, send)


async def _interrupt(error: ServeError, scope: Scope, send: Send) -> None:
    """End a socket or a stream with an error. A stream that has no frame for one is cut off."""
    if scope["type"] == "websocket":
        event = msgspec.json.encode({"type": "error", **error_body(error)}).decode()
        # The client may have left already.
        with contextlib.suppress(OSError, RuntimeError):
            await send({"type": "websocket.send", "text": event})
            await send(
                {"type": "websocket.close", "code": _POLICY_VIOLATION, "reason": error.message}
            )
    elif encode_failure := scope.get(ENCODE_FAILURE):
        await send({"type": "http.response.body", "body": encode_failure(error)})
