"""Busy models take turns, when there is no room for all of them.

A turn begins when a model has loaded. Once it has had its share of time and a request waits for
its room, it gives way: its new requests wait, it finishes those that it has, and is evicted.
"""

import asyncio
import time

# A share is long enough that most of the time goes to answering, and not to loading.
_MIN_SHARE_SECONDS = 10.0
_SHARE_PER_LOAD = 4
# It is short enough that a request can wait out the turns of two other models.
_SHARE_OF_QUEUE_TIMEOUT = 1 / 4
# Within its share, a model keeps its room from a waiting request for this long after a reply. So
# two clients that each send one request after another do not swap their models every time.
_LINGER_SECONDS = 1.0


class Turn:
    """One model's hold on its room."""

    def __init__(self) -> None:
        self._loading_since = 0.0
        self._share_seconds = 0.0
        self._ends_at = 0.0
        self._lingers_until = 0.0
        # Clear while the model is giving way.
        self.admits = asyncio.Event()
        self.admits.set()

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self._ends_at

    @property
    def lingers(self) -> bool:
        """Whether it keeps its room although it has no request at the moment."""
        return time.monotonic() < min(self._lingers_until, self._ends_at)

    def begin_loading(self) -> None:
        self._loading_since = time.monotonic()

    def begin(self, queue_timeout: float) -> None:
        """Start the model's share of time, now that it has loaded."""
        load_seconds = time.monotonic() - self._loading_since
        wanted = max(_MIN_SHARE_SECONDS, _SHARE_PER_LOAD * load_seconds)
        self._share_seconds = min(wanted, queue_timeout * _SHARE_OF_QUEUE_TIMEOUT)
        self._ends_at = time.monotonic() + self._share_seconds

    def linger(self) -> None:
        self._lingers_until = time.monotonic() + _LINGER_SECONDS

    def give_way(self, wanted: bool) -> None:
        """Hold new requests back, or admit them again, which starts a new share."""
        if wanted:
            self.admits.clear()
        elif not self.admits.is_set():
            self.admits.set()
            self._ends_at = time.monotonic() + self._share_seconds
