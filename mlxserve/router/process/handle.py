"""The front's handle on a worker process, and the channels multiplexed over its socket."""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from mlxserve.protocol import wire
from mlxserve.protocol.errors import Fault, ServeError, describe_exit
from mlxserve.router.background import surviving
from mlxserve.router.process.spawn import spawn
from mlxserve.router.process.watchdog import ENGINE_REPORT, Watchdog
from mlxserve.system.scratch import remove_scratch_folders

log = logging.getLogger(__name__)

T = TypeVar("T")
# A worker that is told to stop exits by itself within a step. This is for one that is frozen.
_KILL_SECONDS = 3.0
_POLL_SECONDS = 0.005
_SLICE_BYTES = 2**20
_UNANSWERED = wire.Cancel | wire.ConfigureTranscription | wire.ClearAudio | wire.AppendAudio


def cache_bytes(stats: wire.Stats) -> int:
    """The memory that an engine's running sequences, prefix cache and adapters take."""
    return stats.sequence_bytes + stats.prefix_cache_bytes + sum(stats.adapters.values())


class WorkerLostError(ServeError):
    """The worker died or stalled, through no known fault of this request."""


class Channel:
    """One request's commands to a worker, and their answers."""

    def __init__(self, worker: "WorkerHandle", number: int) -> None:
        self._worker = worker
        self._number = number
        self.inbox: asyncio.Queue[wire.Answer] = asyncio.Queue()

    def send(self, command: wire.Command) -> None:
        self._worker.send(self._number, command)

    def count_output(self) -> int:
        """How many tokens the worker has generated for it, as last reported."""
        return self._worker.stats.tokens_by_channel.get(self._number, 0)

    async def receive(self) -> wire.Answer:
        """Return the next answer, or raise it if it is a failure."""
        answer = await self.inbox.get()
        if isinstance(answer, wire.Failed):
            kind = WorkerLostError if answer is self._worker.crash else ServeError
            raise kind(answer.wording or answer.message, answer.fault, answer.field)
        return answer

    async def ask(self, command: wire.Command, expected: type[T]) -> T:
        """Send a command and return its answer."""
        self.send(command)
        answer = await self.receive()
        assert isinstance(answer, expected)
        return answer


class WorkerHandle:
    """A worker process and the socket to it.

    Creating one never suspends, so the router can do it between a look-up and its lease.
    """

    def __init__(self, log_level: str, environment: Mapping[str, str] = {}) -> None:
        self._process, self._socket = spawn(log_level, environment)
        self.pid = self._process.pid
        self.name = "a spare worker"
        self.stats = wire.Stats()
        # Called when the engine's need for memory has changed, or its caches have shrunk.
        self.on_memory_change: Callable[[], None] = lambda: None
        self._warned_of_drafter = False
        self._numbers = itertools.count()
        self._channels: dict[int, Channel] = {}
        self._outbox: asyncio.Queue[bytearray] = asyncio.Queue()
        self._watchdog = Watchdog(self.pid)
        # Set when the watchdog kills it.
        self.stall_reason: str | None = None
        # Set if it ended without being asked to.
        self.crash: wire.Failed | None = None
        # What the worker itself reported as it died.
        self._fatal_error: wire.Failed | None = None
        # The failure that every channel gets, once it has been stopped or has died.
        self._ending: wire.Failed | None = None
        # Its result says why the process ended.
        self.exited: asyncio.Task[str] = asyncio.create_task(self._read_until_exit())

    def watch(self, timeout: float) -> None:
        """Advance the watchdog by a tick, and kill the worker if it has stalled."""
        if self._watchdog.tick(timeout):
            self.stall_reason = (
                f"made no progress for {timeout:g} s (--stall-timeout), and was ended"
            )
            self._process.kill()

    @contextlib.contextmanager
    def channel(self) -> Iterator[Channel]:
        """Open a channel. Leaving the block frees all that the worker holds for it."""
        number = next(self._numbers)
        channel = self._channels[number] = Channel(self, number)
        if self._ending:
            channel.inbox.put_nowait(self._ending)
        try:
            yield channel
        finally:
            del self._channels[number]
            self.send(number, wire.Cancel())

    async def ask(self, command: wire.Command, expected: type[T]) -> T:
        """Send a command on a channel of its own, and return its answer."""
        with self.channel() as channel:
            return await channel.ask(command, expected)

    def send(self, channel: int, command: wire.Command) -> None:
        """Queue a command, and tell the watchdog what answer it calls for."""
        try:
            data = wire.frame((channel, command))
        except (OverflowError, RecursionError, UnicodeError) as error:
            raise ServeError(f"the request holds a value that cannot be used: {error}") from None
        if isinstance(command, wire.Start | wire.CommitAudio | wire.SetCacheBudget):
            self._watchdog.expect(ENGINE_REPORT)
        elif not isinstance(command, _UNANSWERED):
            self._watchdog.expect(channel, is_load=isinstance(command, wire.Open | wire.Load))
        self._outbox.put_nowait(data)

    def stop(self, reason: str, kill: bool = False) -> None:
        """Fail the open channels and close the socket, which tells the worker to exit."""
        self._end(wire.Failed(reason, Fault.UNAVAILABLE, None))
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if kill:
            self._process.kill()

    def _end(self, failure: wire.Failed) -> None:
        """Fail every channel, now and later. The first failure stands."""
        if self._ending is None:
            self._ending = failure
            for channel in self._channels.values():
                channel.inbox.put_nowait(failure)

    async def _read_until_exit(self) -> str:
        """Deliver the worker's reports until it ends, and return why it did."""
        try:
            with surviving(f"reading from the worker for {self.name}"):
                await self._exchange()
        finally:
            self._socket.close()
            status = await self._reap()
            last = self._fatal_error or wire.Failed(describe_exit(status), Fault.INTERNAL, None)
            message = f"the worker for {self.name} {self.stall_reason or last.message}"
            if self._ending is None:
                self.crash = wire.Failed(
                    f"{message}; the next request reloads it", last.fault, None
                )
                self._end(self.crash)
        return message

    async def _exchange(self) -> None:
        """Send commands and deliver reports, until the socket closes."""
        reader, writer = await asyncio.open_unix_connection(sock=self._socket)
        writing = asyncio.create_task(self._write(writer))
        try:
            with contextlib.suppress(asyncio.IncompleteReadError, OSError):
                while True:
                    size = int.from_bytes(await reader.readexactly(wire.HEADER_BYTES))
                    self._deliver(wire.decode_report(await reader.readexactly(size)))
        finally:
            writing.cancel()
            writer.transport.abort()

    async def _write(self, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                data = memoryview(await self._outbox.get())
                if writer.is_closing():
                    return
                # In slices, since the transport would copy a large command whole, on the loop.
                for start in range(0, len(data), _SLICE_BYTES):
                    writer.write(data[start : start + _SLICE_BYTES])
                    await writer.drain()
                # A large command must not stay in memory until the next one comes.
                del data

    def _warn_of_drafter(self) -> None:
        self._warned_of_drafter = True
        log.warning(
            "The drafter of %s looks broken: %d of its %d draft tokens were accepted. It may be "
            "damaged, or made for another model. Answers are not affected, and --draft-model '' "
            "frees its memory",
            self.name,
            self.stats.accepted_tokens,
            self.stats.drafted_tokens,
        )

    def _deliver(self, report: wire.Report) -> None:
        """Take a report's statistics, and route its answers to their channels."""
        if report.stats is not None:
            before, self.stats = self.stats, report.stats
            self._watchdog.receive(ENGINE_REPORT)
            if report.stats.running or report.stats.waiting:
                self._watchdog.expect(ENGINE_REPORT)
            if self.stats.need != before.need or cache_bytes(self.stats) < cache_bytes(before):
                with surviving("sharing out memory"):
                    self.on_memory_change()
            if self.stats.drafter_looks_broken and not self._warned_of_drafter:
                self._warn_of_drafter()
        for number, answer in report.answers:
            self._watchdog.receive(number)
            if number in self._channels:
                self._channels[number].inbox.put_nowait(answer)
            elif number == wire.NO_CHANNEL and isinstance(answer, wire.Failed):
                self._fatal_error = answer

    async def _reap(self) -> int:
        """Wait for the process to exit, clean up after it, and return its status.

        It polls, since the system may have no thread to spare for waiting.
        """
        deadline = time.monotonic() + _KILL_SECONDS
        while (status := self._process.poll()) is None:
            if time.monotonic() > deadline:
                self._process.kill()
            await asyncio.sleep(_POLL_SECONDS)
        with contextlib.suppress(OSError):
            # Kill whatever it started, such as a rank that is frozen and cannot end by itself.
            os.killpg(self.pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            remove_scratch_folders(self.pid)
        return status
