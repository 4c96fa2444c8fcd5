"""The worker's end of the socket pair."""

import contextlib
import socket
import threading
from collections.abc import Iterator
from typing import IO

from mlxserve.protocol import wire
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.system.fault_log import reported


class Link:
    """Reads the front's commands, and sends it reports from any thread."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._send_lock = threading.Lock()

    def commands(self) -> Iterator[tuple[int, wire.Command, int]]:
        """Yield (channel, command, size in bytes) until the front closes its end or dies."""
        with self._socket.makefile("rb") as stream, contextlib.suppress(ConnectionError):
            for frame in frames(stream):
                channel, command = wire.decode_command(frame)
                yield channel, command, len(frame)

    def send(self, answers: list[tuple[int, wire.Answer]], stats: wire.Stats | None = None) -> None:
        data = wire.frame(wire.Report(answers, stats))
        # If the front has gone, the reading side finds out and ends the process.
        with self._send_lock, contextlib.suppress(ConnectionError):
            self._socket.sendall(data)


def frames(stream: IO[bytes]) -> Iterator[bytes]:
    """Yield each length-prefixed payload, until the stream ends."""
    while True:
        header = stream.read(wire.HEADER_BYTES)
        if len(header) < wire.HEADER_BYTES:
            return
        size = int.from_bytes(header)
        payload = stream.read(size)
        if len(payload) < size:
            return
        yield payload


def failure(error: BaseException) -> wire.Failed:
    """The message that tells the front of an error. One that is not the client's is logged."""
    shown = reported(error, "a request")
    if shown.fault is Fault.INTERNAL and not isinstance(error, ServeError):
        return wire.Failed(f"the model failed ({shown})", shown.fault, shown.field)
    return wire.Failed(shown.message, shown.fault, shown.field, shown.wording)
