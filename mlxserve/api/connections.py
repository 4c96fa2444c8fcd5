"""uvicorn's protocols, made to drop a client that stalls. They would wait for ever."""

import asyncio
import contextlib
import resource
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

# macOS starts a process with 256, and allows this many.
_OPEN_FILES = 10240


def protocols(seconds: float) -> dict[str, Any]:
    """For uvicorn's Config."""

    class Impatient(asyncio.Protocol):
        transport: Any
        _deadline: asyncio.TimerHandle | None = None

        def pause_writing(self) -> None:
            super().pause_writing()
            # Closing would wait for the client to read what is buffered.
            self._deadline = asyncio.get_running_loop().call_later(seconds, self.transport.abort)

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._deadline:
                self._deadline.cancel()

    class Http(Impatient, H11Protocol):
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._greeting = asyncio.get_running_loop().call_later(seconds, self._drop_if_silent)

        def connection_lost(self, error: Exception | None) -> None:
            self._greeting.cancel()
            super().connection_lost(error)

        def _drop_if_silent(self) -> None:
            if self.scope is None:
                self.transport.abort()

    class Socket(Impatient, WebSocketsSansIOProtocol):
        pass

    return {"http": Http, "ws": Socket}


def allow_many() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        with contextlib.suppress(ValueError, OSError):
            most = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
