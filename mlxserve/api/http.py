"""What every route shares: reading a body, answering in JSON, errors and disconnects."""

import asyncio
import contextlib
import logging
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlxserve.core.errors import Fault, ServeError, describe
from mlxserve.router.router import Router

log = logging.getLogger(__name__)

T = TypeVar("T")
# nginx's status for a client that left before its answer.
CLIENT_LEFT = 499


class Call(HttpRequest):
    """A request whose body has been read, into one buffer that grew in place."""

    content: bytearray


Handler = Callable[[Router, Call], Awaitable[ASGIApp]]
ErrorShape = Callable[[ServeError], dict[str, Any]]

STATUS = {
    Fault.INVALID: 400,
    Fault.UNSUPPORTED: 400,
    Fault.CONTEXT_EXCEEDED: 400,
    Fault.MODEL_NOT_FOUND: 404,
    Fault.NOT_FOUND: 404,
    Fault.BROKEN_CHECKPOINT: 500,
    Fault.INTERNAL: 500,
    Fault.UNAVAILABLE: 503,
}
_LONE_SURROGATE = re.compile(rb"\\u[dD][89abAB]\w\w(?!\\u[dD][c-fC-F])")
_HEADERS = {
    # OpenAI's clients otherwise retry any 500, and the file would be just as broken.
    Fault.BROKEN_CHECKPOINT: {"x-should-retry": "false"},
    Fault.UNAVAILABLE: {"retry-after": "1"},
}


class Endpoint:
    """Runs a handler and its response, and cancels both the moment that the client leaves."""

    def __init__(
        self, router: Router, handler: Handler, statuses: Counter[int], shape: ErrorShape
    ) -> None:
        self._shape = shape
        self._router = router
        self._statuses = statuses
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, status, answered = Call(scope, receive), 0, False

        async def noting(message: Message) -> None:
            nonlocal status, answered
            status = message.get("status", status)
            answered = "body" in message and not message.get("more_body")
            await send(message)

        with contextlib.suppress(ClientDisconnect):
            request.content = bytearray()
            async for chunk in request.stream():
                request.content += chunk
            await self._answer_unless_left(request, noting)
        self._statuses[status if answered else CLIENT_LEFT] += 1
        if not answered and request.method == "POST":
            log.info("%d POST %s: the client left", CLIENT_LEFT, request.url.path)

    async def _answer_unless_left(self, request: Call, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer(request, send))
            # With the body read, the only message left to receive is the disconnect.
            leaving = asyncio.ensure_future(request.receive())
            leaving.add_done_callback(lambda _: answering.cancel())
            answering.add_done_callback(lambda _: leaving.cancel())

    async def _answer(self, request: Call, send: Send) -> None:
        try:
            response = await self._handler(self._router, request)
            # A stream raises only before its status has been sent.
            await response(request.scope, request.receive, send)
            return
        except ServeError as error:
            failure = error
        except Exception as error:
            log.exception("%s failed", request.url.path)
            failure = ServeError(describe(error), Fault.INTERNAL)
        await error_response(failure, shape=self._shape)(request.scope, request.receive, send)


def decode(body: bytes | bytearray, shape: type[T], strict: bool = True) -> T:
    text = memoryview(body)[len(BOM_UTF8) if body.startswith(BOM_UTF8) else 0 :]
    try:
        return msgspec.json.decode(text, type=shape, strict=strict)
    except msgspec.ValidationError as error:
        if strict and re.match(r"Expected `int.*got `float`", str(error)):
            # Languages with one type of number write 40 as 40.0.
            return decode(body, shape, strict=False)
        cause, _, path = str(error).partition(" - at `")
        field = path.rpartition("$")[2].strip(".`")
        raise ServeError(f"`{field}`: {cause}" if field else cause, field=field or None) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        # JavaScript writes one of these when a string is cut inside an emoji.
        cause = "it holds half of a surrogate pair" if _LONE_SURROGATE.search(body) else str(error)
        raise ServeError(f"the body is not valid JSON in UTF-8: {cause}") from None


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def error_body(error: ServeError) -> dict[str, Any]:
    """OpenAI's shape, which llama-server's routes use as well."""
    kind = "invalid_request_error" if STATUS[error.fault] < 500 else "server_error"
    return {
        "error": {"message": error.message, "type": kind, "param": error.field, "code": error.fault}
    }


def error_response(
    error: ServeError, status: int | None = None, shape: ErrorShape = error_body
) -> Response:
    return json_response(shape(error), status or STATUS[error.fault], _HEADERS.get(error.fault))
