"""Which models have workers, and which of those may hold weights.

Everything here runs on the event loop and no decision spans an `await`, so the loop is the lock:
a look-up and its lease are one step. A model's weights load only once every worker that was
stopped before has exited, so there are never two copies.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mlxserve.core.config import Config
from mlxserve.core.errors import Fault, ServeError, describe
from mlxserve.router.catalog import Entry
from mlxserve.router.handle import WorkerHandle
from mlxserve.router.resident import Resident, State
from mlxserve.router.room import make_room

SHUTTING_DOWN = "the server is shutting down"


class Residency:
    def __init__(self, config: Config, on_change: Callable[[Entry], None]) -> None:
        self._config = config
        self._settings = config.settings()
        self._on_change = on_change
        self.residents: list[Resident] = []
        # Why each model's last worker ended, until the model next loads.
        self.failures: dict[Path, str] = {}
        # An item for each request that waits for room, oldest first.
        self._queue: list[Resident] = []
        self._stopping: set[WorkerHandle] = set()
        self._spare: WorkerHandle | None = None
        self._keeps_spare = False
        self._closed = False

    def keep_spare(self) -> None:
        """From now on keep a worker ready, its slow imports done, for the next model."""
        self._keeps_spare = True
        self._tidy()

    def of(self, entry: Entry) -> list[Resident]:
        """At most one that takes leases, and before it any that are draining."""
        return [each for each in self.residents if each.entry.path == entry.path]

    @contextlib.contextmanager
    def lease(self, entry: Entry) -> Iterator[Resident]:
        """A worker for this model, which is not evicted or unloaded until the block ends."""
        if self._closed:
            raise ServeError(SHUTTING_DOWN, Fault.UNAVAILABLE)
        for each in self.of(entry):
            # Its tokenizer and settings would be paired with weights that are read only now.
            if each.state is State.UNLOADED and not each.leases and each.entry.stamp != entry.stamp:
                self._unload(each)
        resident = next((each for each in self.of(entry) if not each.draining.is_set()), None)
        resident = resident or self._start(entry)
        resident.leases += 1
        try:
            yield resident
        finally:
            resident.leases -= 1
            resident.served = True
            resident.last_used = time.monotonic()
            self._tidy()

    async def wait_for_room(self, resident: Resident) -> None:
        self._queue.append(resident)
        try:
            self._tidy()
            async with asyncio.timeout(self._settings.queue_timeout):
                await resident.granted.wait()
        except TimeoutError:
            if not resident.granted.is_set():
                raise self._no_room(resident) from None
        finally:
            self._queue.remove(resident)
            self._tidy()

    async def unload(self, entry: Entry) -> None:
        """Requests that have begun are finished first."""
        leaving = self.of(entry)
        for resident in leaving:
            resident.draining.set()
        self._tidy()
        try:
            async with asyncio.timeout(self._settings.queue_timeout):
                for resident in leaving:
                    await asyncio.shield(resident.worker.exited)
        except TimeoutError:
            if busy := sum(resident.leases for resident in leaving):
                raise ServeError(
                    f"{entry.id} is still answering {busy} request(s) after --queue-timeout, "
                    "and will unload when they end",
                    Fault.UNAVAILABLE,
                ) from None

    async def close(self) -> None:
        self._closed = True
        for resident in list(self.residents):
            self._stop(resident, SHUTTING_DOWN)
        if self._spare:
            self._spare.stop(SHUTTING_DOWN, kill=True)
            self._stopping.add(self._spare)
        await asyncio.gather(*(worker.exited for worker in self._stopping))

    def _start(self, entry: Entry) -> Resident:
        worker, self._spare = self._spare, None
        if worker is None or worker.exited.done():
            worker = WorkerHandle(self._settings.log_level)
        resident = Resident(entry, worker, self._config.settings(entry.names))
        self.residents.append(resident)
        resident.opened.add_done_callback(lambda task: self._check(resident, task))
        resident.loaded.add_done_callback(lambda task: self._check(resident, task))
        worker.exited.add_done_callback(lambda task: self._exited(resident))
        return resident

    def _check(self, resident: Resident, task: "asyncio.Task[Any]") -> None:
        if task.cancelled():
            return
        if error := task.exception():
            self._fail(resident, describe(error))
        elif task is resident.loaded and resident in self.residents:
            resident.state = State.LOADED
            self.failures.pop(resident.entry.path, None)
            self._on_change(resident.entry)
        self._tidy()

    def _exited(self, resident: Resident) -> None:
        if not resident.worker.exited.cancelled():
            self._fail(resident, resident.worker.exited.result())
        self._stopping.discard(resident.worker)
        self._tidy()

    def _fail(self, resident: Resident, reason: str) -> None:
        if resident in self.residents:
            self.failures[resident.entry.path] = reason
            self._stop(resident, reason)

    def _stop(self, resident: Resident, reason: str) -> None:
        self.residents.remove(resident)
        # Without weights it has no MLX work to wind down, and it may be deep in its imports.
        resident.worker.stop(reason, kill=resident.state is State.UNLOADED)
        resident.granted.set()
        self._stopping.add(resident.worker)
        if resident.state is not State.UNLOADED or resident.entry.path in self.failures:
            self._on_change(resident.entry)

    def _tidy(self) -> None:
        """Called after every change, so that room goes to a waiter before any newcomer."""
        if self._closed:
            return
        unused = [each for each in self.residents if not each.leases]
        # Only the latest worker that has just a tokenizer is kept, for a run of /tokenize calls.
        bare = [each for each in unused if each.state is State.UNLOADED]
        surplus = sorted(bare, key=lambda each: each.last_used)[:-1]
        for resident in unused:
            if resident.draining.is_set() or resident in surplus:
                self._unload(resident)
        # Speech queues apart, since what a chat model waits for may be only a place.
        for counted in (True, False):
            for resident in (each for each in self._queue if each.counted is counted):
                waits = not resident.granted.is_set() and not self._follows_itself(resident)
                if waits and not self._grant(resident):
                    break
        # Its imports take the CPU for seconds, so it waits until the newest model has answered.
        newest = self.residents[-1] if self.residents else None
        settled = newest is None or (newest.served and newest.state is not State.LOADING)
        if self._keeps_spare and self._spare is None and settled:
            self._spare = WorkerHandle(self._settings.log_level)

    def _holders(self) -> list[Resident]:
        return [each for each in self.residents if each.state is not State.UNLOADED]

    def _follows_itself(self, resident: Resident) -> bool:
        """Whether it waits for its own model's unload. That is no reason for others to wait."""
        return any(holder.entry.path == resident.entry.path for holder in self._holders())

    def _grant(self, resident: Resident) -> bool:
        holders = self._holders()
        settings = self._settings
        models_max = settings.models_max if resident.counted else None
        evicted = make_room(holders, resident.footprint, settings.memory_bytes, models_max)
        if evicted is None:
            return False
        for holder in evicted:
            self._unload(holder)
        resident.grant(after=list(self._stopping))
        self._on_change(resident.entry)
        return True

    def _unload(self, resident: Resident) -> None:
        self._stop(resident, f"{resident.entry.id} was unloaded")

    def _no_room(self, resident: Resident) -> ServeError:
        if self._follows_itself(resident):
            message = f"{resident.entry.id} is finishing its requests in order to unload: try again"
            return ServeError(message, Fault.UNAVAILABLE)
        holders = self._holders()
        busy = ", ".join(holder.entry.id for holder in holders if not holder.idle)
        places = self._settings.models_max
        at_max = resident.counted and places and sum(each.counted for each in holders) >= places
        return ServeError(
            f"no room to load {resident.entry.id} within {self._settings.queue_timeout:g} s: "
            f"it is held by {busy}, still busy. Try again, or raise "
            f"{'--models-max' if at_max else '--memory-limit'} or --queue-timeout",
            Fault.UNAVAILABLE,
        )
