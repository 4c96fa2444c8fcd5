"""The protocol between the worker and one kind of model.

A kind of model is a folder whose `task.py` has a `Task` subclass named `TASK`, and a line in the
table in `worker.py`. The worker owns the threads, the socket and the table of prepared requests,
so a task holds none of them.
"""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar, Protocol, TypeVar

from mlxserve.protocol import wire
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.link import Link, failure
from mlxserve.worker.device import Device

Prepared = TypeVar("Prepared")


class Outbox:
    """Collects the answers of one step or command, which the worker sends as one report."""

    def __init__(self, cancel: Callable[[int], None]) -> None:
        self._cancel = cancel
        self.answers: list[tuple[int, wire.Answer]] = []

    def put(self, channel: int, *answers: wire.Answer) -> None:
        self.answers += [(channel, answer) for answer in answers]

    def fail(self, channel: int, error: Exception) -> None:
        """End a request with an error, and cancel it in its task."""
        self.put(channel, failure(error))
        self._cancel(channel)

    @contextlib.contextmanager
    def guard(self, *channels: int) -> Iterator[None]:
        """Make an error in the block fail these requests, and not the worker."""
        try:
            yield
        except Exception as error:
            for channel in channels:
                self.fail(channel, error)


class Task(Protocol[Prepared]):
    """One checkpoint, and the requests that it is serving. A request is known by its channel.

    `prepare` and `query` run on the input thread, before or after `load`, and must use no weights.
    All else runs on the engine thread, and from `add` on only after `load`.
    """

    # Whether --adapter and --hostfile apply. The worker refuses them otherwise.
    takes_adapter_and_hostfile: ClassVar[bool] = False

    @abstractmethod
    def __init__(self, command: wire.Open, device: Device) -> None:
        """Check the checkpoint and read its tokenizer, but not its weights."""

    @abstractmethod
    def describe(self) -> wire.Opened:
        """What the front needs to know before it makes room for the weights."""

    def prepare(
        self, command: wire.Prepare, attachments: Mapping[bytes, bytes]
    ) -> tuple[Prepared, int]:
        """Validate and tokenize a request. Returns what `add` takes, and its prompt tokens.

        It must keep nothing, so that the worker can drop an abandoned request at any stage. Between
        pieces of long work, it calls `input_queue.yield_point`.
        """
        raise unsupported(command)

    def query(self, command: wire.Command) -> wire.Answer:
        """Answer a command that starts no work, such as Tokenize."""
        raise unsupported(command)

    @abstractmethod
    def load(self, link: Link) -> wire.Loaded:
        """Load the weights. `link` is for news of the whole worker, such as a lost rank."""

    def add(self, channel: int, request: Prepared, outbox: Outbox) -> None:
        """Queue a prepared request."""
        raise unsupported(wire.Start())

    def feed(self, channel: int, command: wire.Command) -> None:
        """Take part of a request whose input is streamed, such as live audio."""
        raise unsupported(command)

    @abstractmethod
    def cancel(self, channel: int) -> None:
        """Drop the channel's request, if it has one."""

    @property
    @abstractmethod
    def busy(self) -> bool:
        """Whether `step` has work to do."""

    @abstractmethod
    def step(self, outbox: Outbox) -> None:
        """Do a short piece of work. Commands, cancellations included, wait until it returns."""

    @abstractmethod
    def stats(self) -> wire.Stats:
        """The requests in progress, and the memory that they hold and need."""

    def set_cache_budget(self, size: int) -> None:
        """Keep caches within this many bytes. A task with no growing cache ignores it."""

    def close(self) -> None:
        """Finish whatever must outlive the process."""


def unsupported(command: wire.Command) -> ServeError:
    return ServeError(f"this model does not support {type(command).__name__}", Fault.UNSUPPORTED)
