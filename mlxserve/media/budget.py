"""The memory that all requests' media may take together.

A request learns what it needs in stages, so it may wait for more while it holds some. The oldest
waiter is served first. If everyone who holds memory is waiting, the youngest of them must give
back all it has and start again. So the oldest always gets through, and nothing deadlocks.
What no request holds may hold the cache, which gives way at once.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Hashable

from mlxserve.media.cache import MediaCache
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.declared import Settings
from mlxserve.settings.units import format_size

Reserve = Callable[[int], Awaitable[None]]


def check_size(size: int, settings: Settings) -> None:
    """Refuse a file that is over --media-max-size."""
    if size > settings.media_max_size:
        raise ServeError(f"it is over {format_size(settings.media_max_size)} (--media-max-size)")


class BudgetPreempted(Exception):
    """The request must release all its memory and start again, to let an older one through."""


class MediaBudget:
    """Grants memory to requests, oldest first. Each is known by its ticket."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.cache = MediaCache()
        self.on_change: Callable[[], None] = lambda: None
        self._tickets = itertools.count()
        self._held: dict[int, int] = {}
        self._waiting: dict[int, tuple[int, asyncio.Future[None]]] = {}

    @property
    def reserved(self) -> int:
        return sum(self._held.values())

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def held_by(self, ticket: int) -> int:
        return self._held.get(ticket, 0)

    def keep(self, key: Hashable, value: object, size: int) -> None:
        """Cache a value of `size` bytes, if there is room for it."""
        self.cache.put(key, value, size, self.limit - self.reserved)

    def enter(self) -> int:
        """Return a new request's ticket, which is its place in the order. It holds nothing yet."""
        return next(self._tickets)

    async def grow(self, ticket: int, size: int) -> None:
        """Wait for `size` more bytes. Raises `BudgetPreempted` if that would deadlock."""
        total = self._held.get(ticket, 0) + size
        if total > self.limit:
            raise ServeError(
                f"this request's media needs {format_size(total)} or more to decode, and "
                f"--media-memory is {format_size(self.limit)}: send less, or raise that"
            )
        granted = asyncio.get_running_loop().create_future()
        self._waiting[ticket] = size, granted
        try:
            self._grant_waiters()
            await granted
            self.on_change()
        finally:
            if self._waiting.pop(ticket, None):
                self._grant_waiters()

    def shrink_to(self, ticket: int, size: int) -> None:
        """Release all but `size` bytes."""
        self._held.pop(ticket, None)
        if size:
            self._held[ticket] = size
        self._grant_waiters()
        self.on_change()

    def _grant_waiters(self) -> None:
        while True:
            waiters = sorted(
                ticket for ticket, (_, wait) in self._waiting.items() if not wait.done()
            )
            if not waiters:
                return
            oldest = waiters[0]
            size, granted = self._waiting[oldest]
            if self.reserved + size > self.limit:
                if self._held.keys() <= set(waiters):
                    self._waiting.pop(max(self._held))[1].set_exception(BudgetPreempted())
                return
            del self._waiting[oldest]
            if size:
                self._held[oldest] = self._held.get(oldest, 0) + size
            self.cache.trim(self.limit - self.reserved)
            granted.set_result(None)
