"""The front's background work: loops that survive errors and cannot end unnoticed, and threads."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from mlxserve.system.fault_log import log_fault

T = TypeVar("T")

# A loop whose rounds fail at once must not spin.
_RETRY_SECONDS = 0.1


@contextlib.contextmanager
def surviving(activity: str) -> Iterator[None]:
    """Log an error in the block, and carry on after it."""
    try:
        yield
    except Exception as error:
        log_fault(error, activity)


class BackgroundLoops:
    """The loops that must run for as long as the server does."""

    def __init__(self) -> None:
        self._tasks: dict[str, asyncio.Task[None]] = {}

    @property
    def stopped(self) -> list[str]:
        """The names of the loops that have ended without being told to, for /health."""
        return [name for name, task in self._tasks.items() if task.done()]

    def start(self, name: str, one_round: Callable[[], Awaitable[None]]) -> None:
        """Await `one_round` over and over, unless a loop of this name has been started."""
        if name not in self._tasks:
            self._tasks[name] = asyncio.create_task(_repeat(name, one_round), name=name)

    async def close(self) -> None:
        tasks, self._tasks = self._tasks.values(), {}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _repeat(name: str, one_round: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await one_round()
        except Exception as error:
            log_fault(error, name)
            await asyncio.sleep(_RETRY_SECONDS)


async def in_thread(work: Callable[[], T]) -> T:
    """Run blocking work on a thread that, unlike asyncio's own, does not hold up the exit."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)


class LimitedThreads:
    """Runs work as `in_thread` does, on a few threads at most. The rest waits its turn."""

    def __init__(self, count: int) -> None:
        self._free = asyncio.Semaphore(count)

    async def run(self, work: Callable[[], T]) -> T:
        await self._free.acquire()
        running = asyncio.create_task(in_thread(work))
        # A thread cannot be stopped, so it counts until it ends, even if its caller has left.
        running.add_done_callback(self._release)
        return await asyncio.shield(running)

    def _release(self, ended: asyncio.Task[T]) -> None:
        self._free.release()
        if not ended.cancelled():
            # Or asyncio would log an error that nobody is waiting for.
            ended.exception()
