"""The threads that do what would block the event loop."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class Cancelled(Exception):
    pass


class CancelToken:
    """One request's cancellation, as a thread sees it."""

    def __init__(self) -> None:
        self._fired = threading.Event()

    def fire(self) -> None:
        self._fired.set()

    def check(self) -> None:
        if self._fired.is_set():
            raise Cancelled


class Pool:
    def __init__(self) -> None:
        # At least two, so that one long clip does not hold up every picture.
        threads = min(max((os.cpu_count() or 2) // 2, 2), 4)
        self._executor = ThreadPoolExecutor(threads, "media")

    async def run(self, token: CancelToken, work: Callable[[], T]) -> T:
        """If cancelled, this still ends only when the thread has, for it holds reserved memory."""

        def checked() -> T:
            token.check()
            return work()

        job = self._executor.submit(checked)
        result = asyncio.wrap_future(job)
        try:
            await asyncio.wait([result])
        except asyncio.CancelledError:
            token.fire()
            job.cancel()
            with contextlib.suppress(Exception):
                await result
            raise
        return result.result()

    def close(self) -> None:
        self._executor.shutdown(wait=False)
