"""A process that a command starts for one piece of work on a model, such as `verify`.

It reads one line of JSON from its socket. It writes a line for each report of its progress, so that
a crash of the GPU's driver still leaves one, and last its result or a `wire.Failed`.
"""

import gc
import os
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from mlxserve.protocol.link import failure
from mlxserve.system.scratch import remove_scratch_folders
from mlxserve.worker.device import Device

T = TypeVar("T")


@dataclass(frozen=True)
class Job(Generic[T]):
    """The work for one type of command. It is given a function that reports its progress."""

    command: type[T]
    work: Callable[[T, Device, Callable[[object], None]], object]
    # Removes what is half-written, if the process that asked for it is killed.
    abandon: Callable[[T], None] = lambda _: None

    def serve(self, connection: socket.socket, device: Device) -> None:
        gc.freeze()
        gc.enable()
        command = msgspec.json.decode(connection.makefile("rb").readline(), type=self.command)
        threading.Thread(target=self._end_with, args=[connection, command], daemon=True).start()

        def send(message: object) -> None:
            connection.sendall(msgspec.json.encode(message) + b"\n")

        device.wake()
        try:
            send(self.work(command, device, send))
        except Exception as error:
            send(failure(error))
        finally:
            device.rest()
            device.release()

    def _end_with(self, connection: socket.socket, command: T) -> None:
        """End this process when the one that started it has gone, leaving no scratch files."""
        try:
            connection.recv(1)
        finally:
            self.abandon(command)
            remove_scratch_folders(os.getpid())
            os._exit(1)
