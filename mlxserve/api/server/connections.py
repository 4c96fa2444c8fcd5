"""Timeouts for stalled and silent clients, which uvicorn lacks."""

import asyncio
import math
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

# The pings that a WebSocket gets within one timeout.
_PINGS = 4


def protocols(seconds: float) -> dict[str, Any]:
    """Return uvicorn's options for protocols that drop a stalled client."""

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
            """Abort unless fewer bytes wait to be sent than `before`, at the last check."""
            left = self.transport.get_write_buffer_size()
            if 0 < left < before:
                loop = asyncio.get_running_loop()
                self._deadline = loop.call_later(seconds, self._expect_reading, left)
            elif left:
                # Closing would wait for the client to read what is buffered.
                self.transport.abort()

    class HttpProtocol(WriteTimeout, H11Protocol):
        """Also aborts a connection that takes over `seconds` to send what no handler is reading.

        That is a request's headers, or the rest of a body that has been refused.
        """

        _input_due: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._expect_input(True)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            self._expect_input(self.conn.their_state is h11.IDLE or self._discards_body)

        def on_response_complete(self) -> None:
            super().on_response_complete()
            self._expect_input(self._discards_body)

        def connection_lost(self, error: Exception | None) -> None:
            super().connection_lost(error)
            self._expect_input(False)

        @property
        def _discards_body(self) -> bool:
            return self.conn.our_state is h11.DONE and self.conn.their_state is h11.SEND_BODY

        def _expect_input(self, expected: bool) -> None:
            if self._input_due and not expected:
                self._input_due.cancel()
                self._input_due = None
            elif expected and not self._input_due:
                self._input_due = self.loop.call_later(seconds, self.transport.abort)

    class WebSocketProtocol(WriteTimeout, WebSocketsSansIOProtocol):
        """Also aborts a WebSocket whose peer has sent nothing for `seconds`, not even a pong.

        Any frame counts, since under backpressure a client's pongs wait behind its audio.
        """

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._heard_at = self.loop.time()
            self._check_silence()

        def data_received(self, data: bytes) -> None:
            self._heard_at = self.loop.time()
            super().data_received(data)

        def connection_lost(self, error: Exception | None) -> None:
            super().connection_lost(error)
            self._next_check.cancel()

        def _check_silence(self) -> None:
            if not self.transport.is_reading():
                self._heard_at = self.loop.time()
            self._next_check = self.loop.call_later(seconds / _PINGS, self._check_silence)
            if self.loop.time() - self._heard_at > seconds:
                self.transport.abort()

    return {
        "http": HttpProtocol,
        "ws": WebSocketProtocol,
        "ws_ping_interval": seconds / _PINGS,
        "ws_ping_timeout": None,
    }
