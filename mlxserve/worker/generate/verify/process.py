"""The process that `mlxserve verify` starts.

It reads one line of JSON from its socket, a `wire.Open`. It writes a line with the report so far
after each stage, so that a crash of the GPU's driver still leaves one, or a `wire.Failed`.
"""

import gc
import os
import socket
import threading

import msgspec

from mlxserve.core import wire
from mlxserve.core.scratch import remove_scratch_folders
from mlxserve.core.verification import Verification
from mlxserve.worker.device import Device
from mlxserve.worker.generate.verify.verifier import verify
from mlxserve.worker.link import failure


def serve(connection: socket.socket, device: Device) -> None:
    """Verify the model that the command names."""
    gc.freeze()
    gc.enable()
    command = msgspec.json.decode(connection.makefile("rb").readline(), type=wire.Open)
    threading.Thread(target=_end_with, args=[connection], daemon=True).start()

    def send(message: Verification | wire.Failed) -> None:
        connection.sendall(msgspec.json.encode(message) + b"\n")

    device.wake()
    try:
        send(verify(command.path, command.settings, device, send))
    except Exception as error:
        send(failure(error))
    finally:
        device.rest()
        device.release()


def _end_with(connection: socket.socket) -> None:
    """End this process when the command has gone, leaving neither weights nor a disk cache."""
    try:
        connection.recv(1)
    finally:
        remove_scratch_folders(os.getpid())
        os._exit(1)
