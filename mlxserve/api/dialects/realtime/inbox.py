"""Reads a socket ahead of the event that is being handled.

A client's pings are answered only as its frames are read, and the official one hangs up when one
goes unanswered for 20 seconds. So a wait for the model must not stop the reading, up to a bound.
"""

import asyncio

from starlette.websockets import WebSocket

MAX_BYTES = 64 * 2**20
# What a frame is taken to cost beyond its text, so that empty ones are bounded too.
_FRAME_BYTES = 256


class Inbox:
    """A queue of a socket's frames, bounded in bytes."""

    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._frames: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._bytes = 0
        self._taken = asyncio.Event()

    async def fill(self) -> None:
        """Read frames until the client disconnects, pausing while the queue is full."""
        while (message := await self._socket.receive())["type"] == "websocket.receive":
            frame = None if message.get("text") is None else message["text"].encode()
            self._frames.put_nowait(frame)
            self._bytes += len(frame or b"") + _FRAME_BYTES
            while self._bytes > MAX_BYTES:
                self._taken.clear()
                await self._taken.wait()

    async def take(self) -> bytes | None:
        """Return the next text frame, or None for a binary one."""
        frame = await self._frames.get()
        self._bytes -= len(frame or b"") + _FRAME_BYTES
        self._taken.set()
        return frame
