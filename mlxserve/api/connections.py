"""Connection limits: timeouts for stalled clients, which uvicorn lacks, and open files."""

import asyncio
import contextlib
import math
import resource
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

# macOS starts a process with 256, and allows this many.
_OPEN_FILES = 10240


def protocols(seconds: float) -> dict[str, Any]:
    """Return uvicorn's `http` and `ws` options, with protocols that drop a stalled client."""

    class WriteTimeout(asyncio.Protocol):
        """Aborts a connection whose client has read nothing for `seconds`."""

        transport: Any
        _deadline: asyncio.TimerHandle | None = None

        def pause_writing(self) -> None:
            super().pause_writing()
            self._expect_reading(math.inf)

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._deadline:
                self._deadline.cancel()

        def _expect_reading(self, before: float) -> None:
            if 0 < (left := self.transport.get_write_buffer_size()) < before:
                loop = asyncio.get_running_loop()
                self._deadline = loop.call_later(seconds, self._expect_reading, left)
            elif left:
                # Closing would wait for the client to read what is buffered.
                self.transport.abort()

    class HttpProtocol(WriteTimeout, H11Protocol):
        """Also aborts a connection whose request headers take longer than `seconds`."""

        _headers_due: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._expect_headers()

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            self._expect_headers()

        def connection_lost(self, error: Exception | None) -> None:
            super().connection_lost(error)
            if self._headers_due:
                self._headers_due.cancel()

        def _expect_headers(self) -> None:
            between_requests = self.conn.their_state is h11.IDLE
            if self._headers_due and not between_requests:
                self._headers_due.cancel()
                self._headers_due = None
            elif between_requests and not self._headers_due:
                loop = asyncio.get_running_loop()
                self._headers_due = loop.call_later(seconds, self.transport.abort)

    class WebSocketProtocol(WriteTimeout, WebSocketsSansIOProtocol):
        """uvicorn's WebSocket protocol, with the write timeout."""

    return {"http": HttpProtocol, "ws": WebSocketProtocol}


def allow_many() -> None:
    """Raise the limit on open files, as far as the system allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        with contextlib.suppress(ValueError, OSError):
            most = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
