"""Admission limits on what is in progress, and the access log."""

import contextlib
import logging
import re
from collections.abc import Iterator

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlxserve.protocol.client import PERSON
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.notices import collect_notices
from mlxserve.router.metrics import NOTES
from mlxserve.router.record import RECORD, RequestRecord
from mlxserve.router.residency.residency import SHUTTING_DOWN
from mlxserve.router.router import Router
from mlxserve.settings.sources import Config

log = logging.getLogger(__name__)

# nginx's status for a client that left before its answer.
CLIENT_LEFT = 499
# A client's own id is kept only if it is one short word, which cannot pass for more of a log line.
_GIVEN_ID = re.compile(r"[A-Za-z0-9._:;/+=@#|{}~-]{1,128}")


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
    """One request's record and log line.

    The line has no query, body or header but x-request-id, since they hold keys, prompts and media.
    """

    def __init__(self, router: Router, path: str, peer: str = "", given_id: str = "") -> None:
        self.record = RequestRecord(path, peer, given_id if _GIVEN_ID.fullmatch(given_id) else None)
        RECORD.set(self.record)
        self._records = router.records
        self._records[self.record.id] = self.record
        self._metrics = router.metrics
        self._notes: list[str] = []
        NOTES.set(self._notes)
        self._notices = collect_notices()

    def headers(self) -> list[tuple[bytes, bytes]]:
        """The reply's ids, and the time that the request has spent in each stage so far."""
        headers = self.ids()
        if self.record.model:
            spent = self.record.seconds().items()
            times = (f"{stage};dur={seconds * 1000:.3f}" for stage, seconds in spent)
            headers.append(("server-timing", ", ".join(times)))
        return [(name.encode(), value.encode()) for name, value in headers]

    def ids(self) -> list[tuple[str, str]]:
        """The reply's headers. `request-id` is always the server's own id, which is unique."""
        record = self.record
        return [("x-request-id", record.given_id or record.id), ("request-id", record.id)]

    def write(self, status: int | str, method: str, route: str, routine: bool) -> None:
        """Count the request and log it. A routine one is logged only at the debug level."""
        record = self._records.pop(self.record.id)
        self._metrics.requests.labels(route, status).inc()
        self._metrics.by_key.count_request(status)
        took = f"{record.age:.2f} s"
        if record.model:
            self._metrics.record_stages(record)
            self._notes.insert(0, record.model)
            stages = (f"{stage} {seconds:.2f}" for stage, seconds in record.seconds().items())
            took += f" ({', '.join(stages)})"
        if person := PERSON.get():
            self._notes.insert(0, f"key {person}")
        notices = [notice.message for notice in self._notices]
        notes = ", ".join([*notices, *self._notes, took])
        name = f"{record.id} id={record.given_id}" if record.given_id else record.id
        line = f"{name} {status} {method} {record.route[:200]}, {notes}"
        level = logging.DEBUG if routine else logging.INFO
        log.log(level, "%s", line if line.isprintable() else repr(line))


class AccessLog:
    """ASGI middleware that gives each request an id, and logs it when it ends."""

    def __init__(self, app: ASGIApp, router: Router) -> None:
        self._app = app
        self._router = router

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        peer = scope["client"][0] if scope.get("client") else ""
        given_id = Headers(scope=scope).get("x-request-id", "")
        line = RequestLog(self._router, scope["path"], peer, given_id)
        status = 0
        answered = False

        async def send_and_record(message: Message) -> None:
            nonlocal status, answered
            if message["type"] == "websocket.accept":
                status, answered = 101, True
                message["headers"] = [*message["headers"], *line.headers()]
            elif "status" in message:
                status = message["status"]
                message["headers"] = [*message["headers"], *line.headers()]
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
            line.write(status, method, route, routine)
