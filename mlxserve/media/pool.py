"""The thread pool for decoding, which would block the event loop, and its cancellation."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class Cancelled(Exception):
    """Raised in a decoding thread whose request was cancelled."""


class CancelToken:
    """A request's cancellation flag, which decoding threads poll."""

    def __init__(self) -> None:
        self._cancelled = threading.Event()

    def cancel(self) -> None:
        self._cancelled.set()

    def check(self) -> None:
        if self._cancelled.is_set():
            raise Cancelled


class MediaPool:
    """Runs blocking media work on a few threads."""

    def __init__(self, threads: int | None = None) -> None:
        # At least two, so that one long clip does not hold up every picture.
        threads = threads or min(max((os.cpu_count() or 2) // 2, 2), 4)
        self._executor = ThreadPoolExecutor(threads, "media")

    async def run(self, token: CancelToken, work: Callable[[], T]) -> T:
        """Run `work` on a thread.

        If cancelled, this still waits for the thread to stop, since that uses reserved memory.
        """

        def checked() -> T:
            token.check()
            return work()

        job = self._executor.submit(checked)
        result = asyncio.wrap_future(job)
        try:
            await asyncio.wait([result])
        except asyncio.CancelledError:
            token.cancel()
            job.cancel()
            with contextlib.suppress(Exception):
                await result
            raise
        return result.result()

    def close(self) -> None:
        self._executor.shutdown(wait=False)
