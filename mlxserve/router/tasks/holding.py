"""Keeps the models of a conversation in memory between its turns."""

import asyncio
import contextlib
from collections.abc import Hashable

from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.errors import ServeError
from mlxserve.router.tasks.workers import WorkerClient

# After this long without a turn they may be evicted, so a forgotten tab locks nobody out.
_QUIET_SECONDS = 120.0


class ModelHold:
    """Loads some models, and keeps them from being evicted while it is renewed."""

    def __init__(self, workers: WorkerClient) -> None:
        self._workers = workers
        self._holds: dict[Hashable, asyncio.Task[None]] = {}
        self._expiry: asyncio.TimerHandle | None = None

    def keep(self, entries: list[Entry]) -> None:
        """Hold just these models, from now on. One whose worker has gone is loaded again."""
        wanted = {entry.key: entry for entry in entries}
        for key, task in list(self._holds.items()):
            if task.done() or key not in wanted:
                self._holds.pop(key).cancel()
        for key, entry in wanted.items():
            if key not in self._holds:
                self._holds[key] = asyncio.create_task(self._hold(entry))
        if self._expiry:
            self._expiry.cancel()
        if wanted:
            self._expiry = asyncio.get_running_loop().call_later(_QUIET_SECONDS, self.keep, [])

    async def release(self) -> None:
        tasks = list(self._holds.values())
        self.keep([])
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _hold(self, entry: Entry) -> None:
        # The request that needs the model reports why it cannot load.
        with contextlib.suppress(ServeError):
            await self._workers.hold(entry)
