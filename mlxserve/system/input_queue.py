"""The commands that wait for a worker's input thread, which tokenizes and compiles grammars.

Small commands go first, and a cancelled one is never begun. Long work calls `yield_point` between
its pieces, where it is ended if its request has been cancelled, and lets small commands pass.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from mlxserve.protocol import wire
from mlxserve.protocol.errors import ServeError

T = TypeVar("T")

# A command of up to this many bytes takes only milliseconds.
_SMALL_BYTES = 2**16
# A command lets later ones pass for a second for each of this many bytes, so none waits for ever.
_BYTES_PER_SECOND = 2**18
_YIELD_SECONDS = 0.01
_LONG_CALLS = ThreadPoolExecutor(1, "long-calls")


@dataclass(eq=False)
class InputJob:
    """One command, and the media that was attached for it."""

    channel: int
    command: wire.Command
    attachments: dict[bytes, bytes]
    size: int
    due: float

    @property
    def cancelled(self) -> bool:
        return isinstance(self.command, wire.Cancel)

    def check(self) -> None:
        """Raise if its request has been cancelled. No client sees the error."""
        if self.cancelled:
            raise ServeError("the request was cancelled")


class InputQueue:
    """The reader thread puts and cancels commands, and the input thread runs `handle` on them."""

    def __init__(self, handle: Callable[[InputJob], None]) -> None:
        self._handle = handle
        self._changed = threading.Condition()
        self._waiting: list[InputJob] = []
        # The job that has been begun, and then a small one that is passing it.
        self._running: list[InputJob] = []

    def put(
        self, channel: int, command: wire.Command, size: int, attachments: dict[bytes, bytes]
    ) -> None:
        size += sum(map(len, attachments.values()))
        due = time.monotonic() + size / _BYTES_PER_SECOND
        with self._changed:
            self._waiting.append(InputJob(channel, command, attachments, size, due))
            self._changed.notify()

    def cancel(self, channel: int) -> None:
        """Turn a channel's commands into Cancels. Each is still answered, for the watchdog."""
        with self._changed:
            for job in (*self._running, *self._waiting):
                if job.channel == channel:
                    job.command = wire.Cancel()
                    job.attachments = {}
                    job.size = 0
                    job.due = 0.0

    def run(self) -> None:
        """Be the input thread."""
        _queue.set(self)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                job = min(self._waiting, key=lambda job: job.due)
            self._run(job)
            # Or its media would stay in memory until the next command.
            del job

    def yield_point(self) -> None:
        self._running[-1].check()
        if len(self._running) > 1:
            # This job is itself passing another.
            return
        # Only those that wait now may pass, so that a flood of them cannot stop this one.
        with self._changed:
            small = [job for job in self._waiting if job.size <= _SMALL_BYTES]
        for job in small:
            self._run(job)

    @property
    def has_large_job(self) -> bool:
        return self._running[-1].size > _SMALL_BYTES

    def _run(self, job: InputJob) -> None:
        with self._changed:
            self._waiting.remove(job)
            self._running.append(job)
        self._handle(job)
        with self._changed:
            self._running.remove(job)


_queue: ContextVar[InputQueue | None] = ContextVar("input_queue", default=None)


def yield_point() -> None:
    """Raise if the current command has been cancelled, and else run the small ones that wait.

    It does nothing on any thread but the input thread.
    """
    if queue := _queue.get():
        queue.yield_point()


def yielding(call: Callable[[], T]) -> T:
    """Make a library call that may be long, cannot be cut into pieces, and releases the GIL.

    For a large command it runs on another thread, while this one stays at a `yield_point`.
    """
    queue = _queue.get()
    if queue is None or not queue.has_large_job:
        return call()
    future = _LONG_CALLS.submit(call)
    try:
        while not wait([future], _YIELD_SECONDS).done:
            queue.yield_point()
    finally:
        future.cancel()
    return future.result()
