"""What every route shares: reading a body, answering in JSON, errors and disconnects."""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from mlxserve.api.server.decoding import count_values, decode
from mlxserve.api.server.handlers import Declared, Handler
from mlxserve.api.server.traffic import Traffic
from mlxserve.protocol.errors import Fault, ServeError, drop_tracebacks
from mlxserve.protocol.notices import notices_field, notices_header
from mlxserve.router.metrics import note
from mlxserve.router.record import current_record
from mlxserve.router.router import Router
from mlxserve.settings.declared import Settings
from mlxserve.settings.units import format_size
from mlxserve.system.fault_log import reported

T = TypeVar("T")

# A body with more values or bytes than these would hold the event loop for tens of milliseconds.
_MANY_VALUES, _MANY_BYTES = 100_000, 2**24
# One thread, since several would pass the GIL among themselves and starve the event loop.
_LARGE_BODIES = ThreadPoolExecutor(1, "large-bodies")


class HttpCall(HttpRequest):
    """An HTTP request whose body has been read, into one buffer that grew in place."""

    content: bytearray
    settings: Settings
    _is_large = False

    async def decoded(self, shape: type[T]) -> T:
        """Parse and validate the JSON body as this type."""
        values = await count_values(self.content, self.settings.json_values)
        self._is_large = values > _MANY_VALUES or len(self.content) > _MANY_BYTES
        depth = self.settings.max_json_depth
        return await self.run(lambda: decode(self.content, shape, max_depth=depth))

    async def run(self, work: Callable[[], T]) -> T:
        """Do work whose cost grows with the decoded body: off the event loop, if that is large."""
        if not self._is_large:
            return work()
        context = contextvars.copy_context()
        return await asyncio.get_running_loop().run_in_executor(_LARGE_BODIES, context.run, work)

    def query(self, shape: type[T]) -> T:
        """Parse and validate the query string as this type."""
        return decode(msgspec.json.encode(dict(self.query_params)), shape, strict=False)


ErrorShape = Callable[[ServeError], dict[str, Any]]

STATUS = {
    Fault.INVALID: 400,
    Fault.UNSUPPORTED: 400,
    Fault.CONTEXT_EXCEEDED: 400,
    Fault.FETCH_FAILED: 400,
    Fault.MODEL_NOT_FOUND: 404,
    Fault.NOT_FOUND: 404,
    Fault.UNAUTHORIZED: 401,
    Fault.FORBIDDEN: 403,
    Fault.TOO_SLOW: 408,
    Fault.TOO_LARGE: 413,
    Fault.BUSY: 429,
    # nginx's for a request that was given up. The official clients would retry a 409 or a 503.
    Fault.CANCELLED: 499,
    Fault.BROKEN_CHECKPOINT: 500,
    Fault.INTERNAL: 500,
    Fault.UNAVAILABLE: 503,
}
_ALWAYS_ADMITTED = ("/models/unload", "/requests/cancel", "/ui/markdown")
_HEADERS = {
    # OpenAI's clients otherwise retry any 500, and the file would be just as broken.
    Fault.BROKEN_CHECKPOINT: {"x-should-retry": "false"},
    Fault.UNAUTHORIZED: {"www-authenticate": "Bearer"},
    Fault.TOO_SLOW: {"connection": "close"},
}


class Endpoint:
    """Runs a handler and its response, and cancels both the moment that the client leaves."""

    def __init__(
        self, router: Router, handler: Handler, traffic: Traffic, shape: ErrorShape
    ) -> None:
        self._router = router
        self._handler = handler
        self._declared = Declared.by(handler)
        self._traffic = traffic
        self._shape = shape

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HttpCall(scope, receive)
        request.settings = self._router.settings
        try:
            with contextlib.ExitStack() as held, contextlib.suppress(ClientDisconnect):
                if _counts_against_limit(request):
                    held.enter_context(self._traffic.request())
                await self._read(request, held)
                await self._answer_until_disconnect(request, send)
        except ServeError as error:
            await error_response(error, shape=self._shape)(scope, receive, send)

    async def _read(self, request: HttpCall, held: contextlib.ExitStack) -> None:
        """Read the body within the size and time limits. Its bytes count until `held` closes."""
        settings = self._router.settings
        size = 0
        stated = int(request.headers.get("content-length") or 0)
        request.content = bytearray()
        held.callback(lambda: self._traffic.release(size))
        try:
            async with asyncio.timeout(settings.client_timeout) as deadline:
                _check_size(stated, settings)
                async for chunk in request.stream():
                    _check_size(size + len(chunk), settings)
                    self._traffic.hold(len(chunk))
                    size += len(chunk)
                    request.content += chunk
                    deadline.reschedule(asyncio.get_running_loop().time() + settings.client_timeout)
        except TimeoutError:
            message = f"the body stalled for {settings.client_timeout:g} s (--client-timeout)"
            raise ServeError(message, Fault.TOO_SLOW) from None

    async def _answer_until_disconnect(self, request: HttpCall, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer(request, send))
            # With the body read, the only message left to receive is the disconnect.
            disconnect = asyncio.ensure_future(request.receive())
            disconnect.add_done_callback(lambda _: answering.cancel())
            answering.add_done_callback(lambda _: disconnect.cancel())

    async def _call_handler(self, request: HttpCall) -> ASGIApp:
        declared = self._declared
        if declared.guard:
            declared.guard(self._router, request)
        arguments = {}
        if declared.query:
            arguments["query"] = request.query(declared.query)
        if declared.body:
            arguments["body"] = await request.decoded(declared.body)
        return await self._handler(self._router, request, **arguments)

    async def _answer(self, request: HttpCall, send: Send) -> None:
        try:
            async with current_record().cancellable():
                response = await self._call_handler(request)
            # A stream raises only before its status has been sent.
            await response(request.scope, request.receive, send)
            return
        except asyncio.CancelledError as error:
            drop_tracebacks(error)
            raise
        except Exception as error:
            failure = reported(error, request.url.path)
            drop_tracebacks(error)
        await error_response(failure, shape=self._shape)(request.scope, request.receive, send)


def _counts_against_limit(request: HttpCall) -> bool:
    """Whether --max-requests applies. A full server can still be watched and relieved."""
    if "probe" in request.query_params:
        return True
    return request.method == "POST" and request.scope["path"] not in _ALWAYS_ADMITTED


def _check_size(size: int, settings: Settings) -> None:
    if size > settings.max_body_size:
        message = f"the body is over {format_size(settings.max_body_size)} (--max-body-size)"
        raise ServeError(message, Fault.TOO_LARGE)


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Encode a reply. One that succeeds carries the request's notices, in itself if it can."""
    if status == 200 and isinstance(content, dict):
        content = content | notices_field()
    elif status == 200:
        headers = {**(headers or {}), **notices_header()}
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def mid_stream_error(error: BaseException, route: str) -> ServeError:
    """Return the error to report, and note it in the log line, whose status says success."""
    failure = reported(error, route)
    drop_tracebacks(error)
    note(f"then {failure.fault}")
    return failure


def error_body(error: ServeError) -> dict[str, Any]:
    """Format an error in OpenAI's shape, which llama-server's routes use as well."""
    kind = "invalid_request_error" if STATUS[error.fault] < 500 else "server_error"
    content = {"message": error.message, "type": kind, "param": error.field, "code": error.fault}
    if error.wording:
        return {"error": content | {"wording": msgspec.to_builtins(error.wording)}}
    return {"error": content}


def error_response(
    error: ServeError, status: int | None = None, shape: ErrorShape = error_body
) -> Response:
    """Build an error's response, with the status and headers that its fault calls for."""
    note(error.fault)
    headers = _HEADERS.get(error.fault, {})
    if error.fault in (Fault.BUSY, Fault.UNAVAILABLE):
        headers = {"retry-after": str(error.retry_seconds)}
    return json_response(shape(error), status or STATUS[error.fault], headers)
