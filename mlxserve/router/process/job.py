"""The front's side of a process that does one piece of work on a model. See `worker/job.py`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from mlxserve.protocol import wire
from mlxserve.protocol.errors import ServeError, describe_exit
from mlxserve.router.process.spawn import start_process
from mlxserve.settings.declared import Settings
from mlxserve.system.scratch import remove_scratch_folders

T = TypeVar("T")


class JobProcess:
    """A process that may import MLX, and the lines of JSON to and from it. Its calls block."""

    def __init__(self, role: str, settings: Settings, environment: Mapping[str, str]) -> None:
        self._process, self._socket = start_process(role, settings.log_level, environment)
        self._lines = self._socket.makefile("rb")

    def send(self, command: object) -> None:
        # If it has died, `messages` says how.
        with contextlib.suppress(ConnectionError):
            self._socket.sendall(msgspec.json.encode(command) + b"\n")

    def messages(self, kinds: Any) -> Iterator[Any]:
        """Its messages, each of one of these kinds, until it ends. Raises if it fails or dies."""
        decode = msgspec.json.Decoder(kinds | wire.Failed).decode
        with contextlib.suppress(ConnectionError):
            for message in map(decode, self._lines):
                if isinstance(message, wire.Failed):
                    raise ServeError(message.message)
                yield message
        if status := self._process.wait():
            raise ServeError(f"the model's process {describe_exit(status)}")

    def ask(self, command: object, kind: type[T]) -> T:
        """Send a command, and return the one message that answers it."""
        self.send(command)
        answer: T | None = next(self.messages(kind), None)
        if answer is None:
            raise ServeError("the model's process ended without an answer")
        return answer

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._lines.close()
        self._socket.close()
        remove_scratch_folders(self._process.pid)


def run_job(
    role: str, command: object, settings: Settings, kinds: Any, environment: Mapping[str, str] = {}
) -> Iterator[Any]:
    """The messages of a job that takes one command."""
    with contextlib.closing(JobProcess(role, settings, environment)) as process:
        process.send(command)
        yield from process.messages(kinds)
