"""Sends the server's events, and reports errors to the client and in the session's log line."""

import contextlib
from typing import Any

import msgspec
from starlette.status import WS_1000_NORMAL_CLOSURE
from starlette.websockets import WebSocket, WebSocketDisconnect

from mlxserve.api.dialects.answer import new_id
from mlxserve.api.server.http import error_body
from mlxserve.protocol.errors import ServeError, drop_tracebacks
from mlxserve.router.metrics import NOTES
from mlxserve.router.record import RequestRecord
from mlxserve.system.fault_log import reported

ROUTE = "/v1/realtime"


class ProtocolError(ServeError):
    """An error with a `code` of OpenAI's, by which clients know that they may ignore it."""

    def __init__(self, message: str, code: str, field: str | None = None) -> None:
        super().__init__(message, field=field)
        self.code = code


class EventSender:
    """The sending half of a socket. Events for a client that has left are dropped."""

    def __init__(self, socket: WebSocket, record: RequestRecord) -> None:
        self._socket = socket
        # The session's own, since each response has another record and log line.
        self.record = record
        self._notes = NOTES.get()
        self.is_open = True

    async def send(self, kind: str, **fields: Any) -> None:
        event = {"type": kind, "event_id": new_id("event_"), **fields}
        try:
            await self._socket.send_text(msgspec.json.encode(event).decode())
        except (WebSocketDisconnect, RuntimeError):
            self.is_open = False

    async def send_error(self, error: Exception, event_id: Any = None) -> None:
        details = self.describe_failure(error, "an event") | {"event_id": event_id}
        await self.send("error", error=details)

    def describe_failure(self, error: Exception, what: str) -> dict[str, Any]:
        """Note a failure in the session's log line, and return it as OpenAI's error object."""
        failure = reported(error, ROUTE)
        drop_tracebacks(error)
        details: dict[str, Any] = error_body(failure)["error"]
        if isinstance(failure, ProtocolError):
            details["code"] = failure.code
        # A message may quote the client, so the log gets only the code.
        self.note(f"{what} failed with {details['code']}")
        return details

    def note(self, text: str) -> None:
        if self._notes is not None and text not in self._notes:
            self._notes.append(text)

    async def close(self, code: int = WS_1000_NORMAL_CLOSURE, reason: str = "") -> None:
        self.is_open = False
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):
            await self._socket.close(code, reason)
