"""A process that a command starts for one piece of work on a model, such as `verify`.

It reads one line of JSON from its socket. It writes a line for each report of its progress, so that
a crash of the GPU's driver still leaves one, and last its result or a `wire.Failed`.
"""

import gc
import os
import queue
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec

from mlxserve.protocol.link import failure
from mlxserve.system.scratch import remove_scratch_folders
from mlxserve.worker.device import Device

T = TypeVar("T")


@dataclass(frozen=True)
class Job(Generic[T]):
    """The work for one type of command. It is given a function that reports its progress."""

    # A type, or a union of tagged structs.
    command: Any
    work: Callable[[T, Device, Callable[[object], None]], object]
    # Removes what is half-written, if the process that asked for it is killed.
    abandon: Callable[[T], None] = lambda _: None
    # Whether it goes on to answer further commands, until its socket is closed.
    repeats: bool = False

    def serve(self, connection: socket.socket, device: Device) -> None:
        gc.freeze()
        gc.enable()
        commands: queue.SimpleQueue[T] = queue.SimpleQueue()
        threading.Thread(target=self._read, args=[connection, commands], daemon=True).start()

        def send(message: object) -> None:
            connection.sendall(msgspec.json.encode(message) + b"\n")

        device.wake()
        try:
            send(self.work(commands.get(), device, send))
            while self.repeats:
                send(self.work(commands.get(), device, send))
        except Exception as error:
            send(failure(error))
        finally:
            device.rest()
            device.release()

    def _read(self, connection: socket.socket, commands: queue.SimpleQueue[T]) -> None:
        """Read commands. End this process when their sender has gone, leaving no scratch files."""
        command = None
        try:
            for line in connection.makefile("rb"):
                command = msgspec.json.decode(line, type=self.command)
                commands.put(command)
        finally:
            if command is not None:
                self.abandon(command)
            remove_scratch_folders(os.getpid())
            os._exit(1)
