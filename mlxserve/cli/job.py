"""Runs one piece of work on a model in a process that may import MLX. See `worker/job.py`."""

from collections.abc import Iterator
from typing import Any

import msgspec

from mlxserve.protocol import wire
from mlxserve.protocol.errors import ServeError, describe_exit
from mlxserve.router.process.spawn import start_process
from mlxserve.settings.declared import Settings
from mlxserve.system.scratch import remove_scratch_folders


def run_job(role: str, command: object, settings: Settings, kinds: Any) -> Iterator[Any]:
    """Start the process, and yield its messages of these `kinds`. Raises if it fails or dies."""
    decode = msgspec.json.Decoder(kinds | wire.Failed).decode
    process, ours = start_process(role, settings.log_level)
    try:
        with ours, ours.makefile("rb") as lines:
            ours.sendall(msgspec.json.encode(command) + b"\n")
            for message in map(decode, lines):
                if isinstance(message, wire.Failed):
                    raise ServeError(message.message)
                yield message
            status = process.wait()
            if status:
                raise ServeError(f"the model's process {describe_exit(status)}")
    finally:
        process.kill()
        process.wait()
        remove_scratch_folders(process.pid)
