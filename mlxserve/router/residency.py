"""Which models have workers, and which of those may hold weights.

Everything here runs on the event loop and no decision spans an `await`, so the loop is the lock:
a look-up and its lease are one step. A model's weights load only once every worker that was
stopped before has exited, so there are never two copies.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from mlxserve.core.config import Config
from mlxserve.core.errors import Fault, ServeError, describe
from mlxserve.core.footprint import PROCESS_BYTES
from mlxserve.core.units import format_size
from mlxserve.hub.entry import Entry
from mlxserve.router.crashes import Crashes
from mlxserve.router.handle import WorkerHandle
from mlxserve.router.memory import Need, apportion
from mlxserve.router.pressure import Pressure, system_pressure
from mlxserve.router.resident import Resident, State
from mlxserve.router.room import make_room
from mlxserve.router.watchdog import TICK_SECONDS

SHUTTING_DOWN = "the server is shutting down"
_CRITICAL_TICKS = 4


class Residency:
    def __init__(
        self,
        config: Config,
        on_change: Callable[[Entry], None],
        on_crash: Callable[[Entry], None],
        media_bytes: Callable[[], int],
        pinned: Entry | None = None,
    ) -> None:
        self._on_crash = on_crash
        self._media_bytes = media_bytes
        self._pinned = pinned
        self._config = config
        self._settings = config.settings()
        self._on_change = on_change
        self.residents: list[Resident] = []
        # Why each model's last worker ended, until the model next loads.
        self.failures: dict[Hashable, str] = {}
        self.crashes = Crashes()
        self.memory_limit = self._settings.memory_bytes
        self._pressure = Pressure.NONE
        self._critical_ticks = 0
        self._ticking: asyncio.Task[None] | None = None
        # An item for each request that waits for room, oldest first.
        self.queue: list[Resident] = []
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
        return [each for each in self.residents if each.entry.key == entry.key]

    def failure(self, entry: Entry) -> str | None:
        reason = self.failures.get(entry.key)
        if wait := math.ceil(self.crashes.wait(entry.key)):
            count = self.crashes.in_a_row[entry.key]
            return f"{reason}. After {count} crashes in a row, it is not tried again for {wait} s"
        return reason

    @contextlib.contextmanager
    def lease(self, entry: Entry) -> Iterator[Resident]:
        """A worker for this model, which is not evicted or unloaded until the block ends."""
        if self._closed:
            raise ServeError(SHUTTING_DOWN, Fault.UNAVAILABLE)
        for each in self.of(entry):
            if each.worker.exited.done():
                self._exited(each)
        if wait := math.ceil(self.crashes.wait(entry.key)):
            error = ServeError(self.failure(entry) or "", Fault.UNAVAILABLE)
            error.retry_seconds = wait
            raise error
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
        if resident.footprint > self.memory_limit:
            raise ServeError(
                f"{resident.entry.id} needs {format_size(resident.footprint)}, and --memory-limit "
                f"is {format_size(self.memory_limit)}: raise that, or use a smaller model",
                Fault.UNSUPPORTED,
                "model",
            )
        self.queue.append(resident)
        try:
            self._tidy()
            async with asyncio.timeout(self._settings.queue_timeout):
                await resident.granted.wait()
        except TimeoutError:
            if not resident.granted.is_set():
                raise self._no_room(resident) from None
        finally:
            self.queue.remove(resident)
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
        if self._ticking:
            self._ticking.cancel()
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
        settings = entry.settings(self._config)
        resident = Resident(entry, worker, settings, pinned=entry is self._pinned)
        worker.on_need = self.share_memory
        self._ticking = self._ticking or asyncio.create_task(self._tick_for_ever())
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
        elif task is resident.opened:
            self.memory_limit = self._settings.memory_for(task.result().working_set)
        elif task is resident.loaded and resident in self.residents:
            resident.state = State.LOADED
            self.failures.pop(resident.entry.key, None)
            self._on_change(resident.entry)
        self._tidy()

    def _exited(self, resident: Resident) -> None:
        if resident.worker.crash and not resident.mourned:
            resident.mourned = True
            self.crashes.record(resident.entry.key)
            self._on_crash(resident.entry)
        if not resident.worker.exited.cancelled():
            self._fail(resident, resident.worker.exited.result())
        self._stopping.discard(resident.worker)
        self._tidy()

    def _fail(self, resident: Resident, reason: str) -> None:
        if resident in self.residents:
            self.failures[resident.entry.key] = reason
            self._stop(resident, reason)

    def _stop(self, resident: Resident, reason: str) -> None:
        self.residents.remove(resident)
        # Without weights it has no MLX work to wind down, and it may be deep in its imports.
        resident.worker.stop(reason, kill=resident.state is State.UNLOADED)
        resident.granted.set()
        self._stopping.add(resident.worker)
        if resident.state is not State.UNLOADED or resident.entry.key in self.failures:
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
            for resident in (each for each in self.queue if each.counted is counted):
                waits = not resident.granted.is_set() and not self._follows_itself(resident)
                if waits and not self._grant(resident):
                    break
        self.share_memory()
        # Its imports take the CPU for seconds, so it waits until the newest model has answered.
        newest = self.residents[-1] if self.residents else None
        settled = newest is None or (newest.served and newest.state is not State.LOADING)
        if self._keeps_spare and self._spare is None and settled:
            self._spare = WorkerHandle(self._settings.log_level)

    def share_memory(self) -> None:
        """When it is short, prefixes go first, then idle models, then the newest sequences."""
        while True:
            holders = self._holders()
            engines = [each for each in holders if each.state is State.LOADED and each.counted]
            needs = [Need(*each.worker.stats.need) for each in engines]
            fixed = sum(each.opened.result().weight_bytes + PROCESS_BYTES for each in holders)
            pool = self.memory_limit - fixed - self._media_bytes()
            if sum(each.wanted for each in needs) <= pool or not self._evict_one():
                break
        squeezed = self._critical_ticks > _CRITICAL_TICKS and not any(e.idle for e in holders)
        shares = apportion(0 if squeezed else pool, needs, self._pressure is Pressure.NONE)
        for engine, share in zip(engines, shares, strict=True):
            engine.allow(share)

    def tick(self, pressure: Pressure) -> None:
        self._pressure = pressure
        self._critical_ticks = self._critical_ticks + 1 if pressure is Pressure.CRITICAL else 0
        # Each remedy gets time to show before the next is tried.
        if self._critical_ticks and not self._critical_ticks % _CRITICAL_TICKS:
            self._evict_one()
        for each in list(self.residents):
            each.worker.watch(self._settings.stall_timeout)
            if each.expires_in == 0 and not each.leases and each.state is not State.LOADING:
                self._unload(each)
        self._tidy()

    async def _tick_for_ever(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.tick(system_pressure())

    def _evict_one(self) -> bool:
        idle = [each for each in self.residents if each.idle]
        if idle:
            self._unload(min(idle, key=lambda each: each.last_used))
        return bool(idle)

    def _holders(self) -> list[Resident]:
        return [each for each in self.residents if each.state is not State.UNLOADED]

    def _follows_itself(self, resident: Resident) -> bool:
        """Whether it waits for its own model's unload. That is no reason for others to wait."""
        return any(holder.entry.key == resident.entry.key for holder in self._holders())

    def _grant(self, resident: Resident) -> bool:
        holders = self._holders()
        settings = self._settings
        models_max = settings.models_max if resident.counted else None
        evicted = make_room(holders, resident.footprint, self.memory_limit, models_max)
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
            f"it is held by {busy}, busy or pinned. Try again, or raise "
            f"{'--models-max' if at_max else '--memory-limit'} or --queue-timeout",
            Fault.UNAVAILABLE,
        )
