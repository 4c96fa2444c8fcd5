"""Admission limits on what is in progress, and the access log."""

import contextlib
import logging
import secrets
import time
from collections.abc import Iterator

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlxserve.protocol.client import PERSON
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.notices import collect_notices
from mlxserve.router.metrics import NOTES, Metrics
from mlxserve.router.residency.residency import SHUTTING_DOWN
from mlxserve.settings.sources import Config

log = logging.getLogger(__name__)

# nginx's status for a client that left before its answer.
CLIENT_LEFT = 499


class Traffic:
    """Counts the requests, sockets and body bytes in progress, and refuses any over the limits."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.requests = self.sockets = self._body_bytes = 0
        # The server is finishing what it has begun, and takes nothing new.
        self.draining = False

    @contextlib.contextmanager
    def request(self) -> Iterator[None]:
        """Count a request for the length of the block, or refuse it."""
        self._admit(
            self.requests, self._config.settings().max_requests, "requests", "--max-requests"
        )
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    @contextlib.contextmanager
    def socket(self) -> Iterator[None]:
        """Count a WebSocket for the length of the block, or refuse it."""
        self._admit(self.sockets, self._config.settings().max_sockets, "sockets", "--max-sockets")
        self.sockets += 1
        try:
            yield
        finally:
            self.sockets -= 1

    def hold(self, size: int) -> None:
        """Count bytes of a body.

        Bodies are in memory, so together they get twice --max-body-size.
        """
        if self._body_bytes + size > 2 * self._config.settings().max_body_size:
            message = "the bodies in progress fill twice --max-body-size: try again"
            raise ServeError(message, Fault.BUSY)
        self._body_bytes += size

    def release(self, size: int) -> None:
        self._body_bytes -= size

    def _admit(self, count: int, limit: int, what: str, flag: str) -> None:
        if self.draining:
            raise ServeError(SHUTTING_DOWN, Fault.UNAVAILABLE)
        if count >= limit:
            message = f"{count} {what} are in progress: try again, or raise {flag}"
            raise ServeError(message, Fault.BUSY)


class RequestLog:
    """One request's id and log line.

    The line has no query, header or body, which is where keys, prompts and media are.
    """

    def __init__(self, metrics: Metrics) -> None:
        self.name = f"req_{secrets.token_hex(6)}"
        self._metrics = metrics
        self._began = time.perf_counter()
        self._notes: list[str] = []
        NOTES.set(self._notes)
        self._notices = collect_notices()

    def write(self, status: int | str, method: str, path: str, route: str, routine: bool) -> None:
        """Count the request and log it. A routine one is logged only at the debug level."""
        self._metrics.requests.labels(route, status).inc()
        self._metrics.by_key.count_request(status)
        if person := PERSON.get():
            self._notes.insert(0, f"key {person}")
        notices = [notice.message for notice in self._notices]
        notes = ", ".join([*notices, *self._notes, f"{time.perf_counter() - self._began:.2f} s"])
        line = f"{self.name} {status} {method} {path[:200]}, {notes}"
        level = logging.DEBUG if routine else logging.INFO
        log.log(level, "%s", line if line.isprintable() else repr(line))


class AccessLog:
    """ASGI middleware that gives each request an id, and logs it when it ends."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        line = RequestLog(self._metrics)
        status = 0
        answered = False

        async def send_and_record(message: Message) -> None:
            nonlocal status, answered
            if message["type"] == "websocket.accept":
                status, answered = 101, True
            elif "status" in message:
                status = message["status"]
                ids = [(header, line.name.encode()) for header in (b"x-request-id", b"request-id")]
                message["headers"] = [*message["headers"], *ids]
            elif "body" in message:
                answered = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, send_and_record)
        finally:
            if not answered:
                status = CLIENT_LEFT
            method = scope.get("method", "SOCKET")
            # Clients and monitors poll these, and the page has a streaming answer rendered often.
            frequent = method in ("GET", "HEAD", "OPTIONS") or scope["path"] == "/ui/markdown"
            routine = frequent and status not in (401, 403)
            route = getattr(scope.get("route"), "path", "")
            line.write(status, method, scope["path"], route, routine)
