"""Each model's current state, and a feed of its changes."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol import wire
from mlxserve.router.residency.residency import Residency
from mlxserve.router.residency.resident import State, result_of


@dataclass(frozen=True)
class Status:
    """A snapshot of one model. The worker's details are None while the model is unloaded."""

    entry: Entry
    state: State
    failure: str | None
    pid: int | None = None
    opened: wire.Opened | None = None
    loaded: wire.Loaded | None = None
    stats: wire.Stats | None = None
    expires_in: float | None = None


class StatusMonitor:
    """Reads a model's status, and publishes its changes to watchers."""

    def __init__(self, residency: Residency) -> None:
        self._residency = residency
        self._watchers: set[asyncio.Queue[Status | None]] = set()

    def of(self, entry: Entry) -> Status:
        """Return the model's status now."""
        failure = self._residency.failure(entry)
        resident = self._residency.holder_of(entry)
        if resident is None:
            return Status(entry, State.UNLOADED, failure)
        return Status(
            entry,
            resident.state,
            failure,
            resident.worker.pid,
            result_of(resident.opened),
            result_of(resident.loaded),
            resident.worker.stats,
            resident.expires_in,
        )

    @contextlib.contextmanager
    def watch(self) -> Iterator[asyncio.Queue[Status | None]]:
        """Subscribe to every change of a model's state. None marks the router's closing."""
        changes: asyncio.Queue[Status | None] = asyncio.Queue()
        self._watchers.add(changes)
        try:
            yield changes
        finally:
            self._watchers.remove(changes)

    def publish(self, entry: Entry) -> None:
        for changes in self._watchers:
            changes.put_nowait(self.of(entry))

    def close(self) -> None:
        for changes in self._watchers:
            changes.put_nowait(None)
