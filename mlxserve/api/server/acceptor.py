"""Accepts connections while there are files to spare, and answers the others with a 503."""

import asyncio
import contextlib
import resource
import socket
from collections.abc import Callable, Coroutine

import msgspec

from mlxserve.api.server.http import error_body
from mlxserve.system.fault_log import out_of

# Connections leave this many files, or a quarter of the limit, for workers, checkpoints and media.
_RESERVED_FILES = 64
# Closing a socket resets it if a request then arrives, and the client would not see the answer.
_LINGER_SECONDS = 1.0


class Acceptor:
    """Accepts connections in the place of asyncio's server, which takes every file that is left."""

    def __init__(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        listener.setblocking(False)
        self._listener = listener
        self._protocol = protocol
        self._connecting: set[asyncio.Task[None]] = set()
        self._refusing: set[asyncio.Task[None]] = set()

    async def accept(self) -> None:
        """Wait for one connection, and serve or refuse it."""
        loop = asyncio.get_running_loop()
        try:
            connection, _ = await loop.sock_accept(self._listener)
        except ConnectionError:
            return
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        reserved = min(_RESERVED_FILES, limit // 4)
        # A new descriptor is the lowest that is free, so all below it are in use.
        left = limit - connection.fileno()
        if limit == resource.RLIM_INFINITY or left > reserved:
            _start(self._connect(connection), self._connecting)
            return
        _start(_refuse(connection), self._refusing)
        # Refusals may take half of the reserve. Later clients wait in the listener's backlog.
        if len(self._refusing) >= reserved // 2:
            await asyncio.wait(self._refusing, return_when=asyncio.FIRST_COMPLETED)

    async def _connect(self, connection: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(self._protocol, connection)
        except OSError:
            # The client has left already.
            connection.close()


async def _refuse(connection: socket.socket) -> None:
    """Answer with a 503, whatever the request is going to be, and wait for the client to close."""
    body = msgspec.json.encode(error_body(out_of("open files")))
    head = (
        "HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\n"
        f"content-length: {len(body)}\r\nretry-after: 1\r\nconnection: close\r\n\r\n"
    )
    loop = asyncio.get_running_loop()
    with connection, contextlib.suppress(OSError):
        connection.send(head.encode() + body)
        connection.shutdown(socket.SHUT_WR)
        async with asyncio.timeout(_LINGER_SECONDS):
            while await loop.sock_recv(connection, 2**20):  # noqa: ASYNC110
                # Bytes that have arrived are read without yielding.
                await asyncio.sleep(0)


def _start(work: Coroutine[None, None, None], tasks: set[asyncio.Task[None]]) -> None:
    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(tasks.discard)
