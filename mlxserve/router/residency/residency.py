"""Starts, loads, evicts and stops the models' workers, within the memory limit.

Everything here runs on the event loop and no decision spans an `await`, so the loop is the lock:
a look-up and its lease are one step. A model's weights load only once every worker that was
stopped before has exited, so there are never two copies, and the others have shrunk their caches.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.tunings import tuning_for
from mlxserve.hub.checkpoint.footprint import footprint
from mlxserve.protocol.errors import Fault, ServeError, describe
from mlxserve.protocol.tuning import environment_for
from mlxserve.router.background import BackgroundLoops, surviving
from mlxserve.router.process.crashes import CrashBackoff, Failure
from mlxserve.router.process.handle import WorkerHandle
from mlxserve.router.process.watchdog import TICK_SECONDS
from mlxserve.router.residency import refusals
from mlxserve.router.residency.budgets import CacheBudgets
from mlxserve.router.residency.opened_files import FilesChangedError, ModelDeletedError
from mlxserve.router.residency.pressure import Pressure, system_pressure
from mlxserve.router.residency.resident import Resident, State
from mlxserve.router.residency.room import make_room, must_give_way
from mlxserve.settings.declared import Settings
from mlxserve.settings.sources import Config
from mlxserve.settings.units import format_size

SHUTTING_DOWN = "the server is shutting down"


class Residency:
    """Decides which models have workers, and which of those may hold weights."""

    def __init__(
        self,
        config: Config,
        loops: BackgroundLoops,
        on_change: Callable[[Entry], None],
        on_crash: Callable[[Entry], None],
        media_bytes: Callable[[], int],
        is_only: Callable[[Entry], bool] = lambda entry: False,
    ) -> None:
        self._loops = loops
        self._on_crash = on_crash
        self._media_bytes = media_bytes
        self._is_only = is_only
        self._config = config
        self._on_change = on_change
        # Called before a model is given a worker.
        self.on_worker_start: Callable[[Entry], None] = lambda _: None
        self.residents: list[Resident] = []
        # Why each model's last worker ended, until the model next loads.
        self.failures: dict[Hashable, Failure] = {}
        self.crashes = CrashBackoff()
        # Metal's recommendation, once a worker has asked for it.
        self._working_set: int | None = None
        self._budgets = CacheBudgets(self.with_weights, self._evict_one)
        # An item for each request that waits for room, oldest first.
        self.queue: list[Resident] = []
        # A model's key for each request that is going to need its weights.
        self._expected: list[Hashable] = []
        # For each deletion that is under way, a test of whether it concerns a model.
        self._deletions: list[Callable[[Entry], bool]] = []
        self._stopping: set[WorkerHandle] = set()
        self._spare: WorkerHandle | None = None
        self._keeps_spare = False
        self._closed = False

    @property
    def _settings(self) -> Settings:
        return self._config.settings()

    @property
    def memory_limit(self) -> int:
        return self._settings.memory_for(self._working_set)

    def keep_spare(self) -> None:
        """From now on, keep a spare worker with its slow imports done, for the next model."""
        self._keeps_spare = True
        self._reconcile()

    def of(self, entry: Entry) -> list[Resident]:
        """Return the model's residents: any draining ones, then at most one that takes leases."""
        return [resident for resident in self.residents if resident.entry.key == entry.key]

    def with_weights(self) -> list[Resident]:
        """Return the residents that are loading or loaded."""
        return [resident for resident in self.residents if resident.state is not State.UNLOADED]

    def loaded(self) -> list[Resident]:
        """Return the residents whose weights are loaded."""
        return [resident for resident in self.residents if resident.state is State.LOADED]

    def holder_of(self, entry: Entry) -> Resident | None:
        """Return the resident that holds or is loading this model's weights, if any."""
        return next((held for held in self.with_weights() if held.entry.key == entry.key), None)

    def set_idle_timeout(self, entry: Entry, seconds: float | None) -> None:
        """Override the model's idle timeout until it unloads: None for never, 0 for at once."""
        for resident in self.of(entry):
            resident.idle_timeout = seconds

    def failure(self, entry: Entry) -> str | None:
        """Say why the model's last worker ended, and for how long it is backed off."""
        failure = self.failures.get(entry.key)
        if failure is None:
            return None
        wait = math.ceil(self.crashes.seconds_left(entry.key))
        if wait:
            count = self.crashes.in_a_row[entry.key]
            return (
                f"{failure.reason}. After {count} crashes in a row, it is not tried again for "
                f"{wait} s"
            )
        model = entry.served_by
        if failure.applies_to(model, model.settings(self._config)):
            return failure.reason
        return None

    async def wait_for_turn(self, entry: Entry) -> None:
        """Wait while the model is giving way to another, for at most --queue-timeout.

        The caller must hold no lease on it, which would keep it from ever making room.
        """
        holder = self.holder_of(entry)
        if holder is None or await self._set_in_time(holder.turn.admits):
            return
        # If it gave way to a load, that has timed out by now, and this request may go on. If it
        # gives way to a long sequence, that has no timeout.
        if holder in self._budgets.giving_way:
            raise refusals.no_cache_memory(holder, self.with_weights(), self._settings)

    @contextlib.contextmanager
    def lease(self, entry: Entry) -> Iterator[Resident]:
        """Yield the model's resident, starting a worker if there is none.

        It is not evicted or unloaded until the block ends. An adapter or a preset gets its model's.
        """
        resident = self._resident_for(entry.served_by)
        resident.names_used.add(entry.id)
        resident.leases += 1
        try:
            yield resident
        finally:
            resident.leases -= 1
            resident.served = True
            resident.last_used = time.monotonic()
            if self.queue:
                resident.turn.linger()
            self._reconcile()

    @contextlib.contextmanager
    def expect_load(self, entry: Entry) -> Iterator[None]:
        """Read the model's weights ahead during the block, while it has a worker that lacks them.

        This is no lease: it starts no worker, and keeps none.
        """
        self._expected.append(entry.key)
        try:
            self._update_read_ahead()
            yield
        finally:
            self._expected.remove(entry.key)
            self._update_read_ahead()

    @contextlib.contextmanager
    def deleting(self, concerns: Callable[[Entry], bool]) -> Iterator[None]:
        """Keep new requests from loading these models during the block.

        Afterwards they find the files gone, or load as usual if nothing was deleted.
        """
        self._deletions.append(concerns)
        try:
            yield
        finally:
            self._deletions.remove(concerns)
            self._reconcile()

    async def wait_for_room(self, resident: Resident) -> None:
        """Queue until the model's weights may load, for at most --queue-timeout."""
        if resident.footprint > self.memory_limit:
            raise ServeError(
                f"{resident.entry.id} needs {format_size(resident.footprint)}, and --memory-limit "
                f"is {format_size(self.memory_limit)}: raise that, or use a smaller model",
                Fault.UNSUPPORTED,
                "model",
            )
        self.queue.append(resident)
        try:
            self._reconcile()
            if not await self._set_in_time(resident.others_shrunk):
                raise refusals.no_room(resident, self.with_weights(), self._settings)
        finally:
            self.queue.remove(resident)
            self._reconcile()

    async def wait_for_cache_memory(self, resident: Resident) -> None:
        """Wait until a loaded model has memory to run a sequence, for at most --queue-timeout."""
        if not await self._set_in_time(resident.has_cache_memory):
            raise refusals.no_cache_memory(resident, self.with_weights(), self._settings)

    async def _set_in_time(self, event: asyncio.Event) -> bool:
        """Wait for an event for at most --queue-timeout, and return whether it came."""
        try:
            async with asyncio.timeout(self._settings.queue_timeout):
                return await event.wait()
        except TimeoutError:
            return event.is_set()

    async def unload(self, entry: Entry) -> None:
        """Stop the model's worker, once the requests that it has begun are finished."""
        leaving = [resident for resident in self.residents if resident.precedes(entry.served_by)]
        for resident in leaving:
            resident.draining.set()
            resident.outdated = False
        self._reconcile()
        try:
            async with asyncio.timeout(self._settings.queue_timeout):
                for resident in leaving:
                    await asyncio.shield(resident.worker.exited)
        except TimeoutError:
            busy = sum(resident.leases for resident in leaving)
            if busy:
                raise ServeError(
                    f"{entry.id} is still answering {busy} request(s) after --queue-timeout, "
                    "and will unload when they end",
                    Fault.UNAVAILABLE,
                ) from None

    def dismiss(self, resident: Resident, reason: str) -> None:
        """Stop a worker at once, and end the waits of its requests. No failure is recorded."""
        if resident in self.residents:
            self._stop(resident, reason)

    async def close(self) -> None:
        """Stop every worker, and wait for them to exit."""
        self._closed = True
        for resident in list(self.residents):
            self._stop(resident, SHUTTING_DOWN)
        if self._spare:
            self._spare.stop(SHUTTING_DOWN, kill=True)
            self._stopping.add(self._spare)
        await asyncio.gather(*(worker.exited for worker in self._stopping))

    def _resident_for(self, entry: Entry) -> Resident:
        """The model's resident that takes leases, started if need be. Raises during a backoff."""
        if self._closed:
            raise ServeError(SHUTTING_DOWN, Fault.UNAVAILABLE)
        for resident in self.of(entry):
            # Its exit may not have been handled yet.
            if resident.worker.exited.done():
                self._on_exit(resident)
        wait = math.ceil(self.crashes.seconds_left(entry.key))
        if wait:
            error = ServeError(self.failure(entry) or "", Fault.UNAVAILABLE)
            error.retry_seconds = wait
            raise error
        for resident in self.of(entry):
            # If the checkpoint has changed, an old tokenizer must not be paired with new weights.
            is_unused = resident.state is State.UNLOADED and not resident.leases
            if is_unused and resident.entry.stamp != entry.stamp:
                self._unload(resident)
        for resident in self.of(entry):
            if not resident.draining.is_set():
                return resident
        return self._start(entry)

    def _start(self, entry: Entry) -> Resident:
        """Give the model a worker: the spare if there is one, or else a new process."""
        settings = entry.settings(self._config)
        self.on_worker_start(entry)
        tuning = tuning_for(entry, settings)
        if tuning and environment_for(tuning.choices):
            # MLX has read its environment by the time that a spare is ready.
            worker = WorkerHandle(self._settings.log_level, environment_for(tuning.choices))
        elif self._spare and not self._spare.exited.done():
            worker, self._spare = self._spare, None
        else:
            worker, self._spare = WorkerHandle(self._settings.log_level), None
        resident = Resident(entry, worker, settings, self._is_only(entry), tuning)
        worker.on_memory_change = self.share_memory
        self._loops.start("watching the workers", self._next_tick)
        self.residents.append(resident)
        resident.opened.add_done_callback(lambda task: self._on_stage_done(resident, task))
        resident.loaded.add_done_callback(lambda task: self._on_stage_done(resident, task))
        worker.exited.add_done_callback(lambda task: self._on_exit(resident))
        self._update_read_ahead()
        return resident

    def _update_read_ahead(self) -> None:
        """Read ahead the weights that are expected and can fit, unless memory is short."""
        for resident in self.residents:
            resident.set_read_ahead(
                resident.state is not State.LOADED
                and resident.entry.key in self._expected
                and footprint(resident.entry.checkpoint.stored_bytes) <= self.memory_limit
                and self._budgets.pressure is Pressure.NONE
            )

    def _on_stage_done(self, resident: Resident, task: "asyncio.Task[Any]") -> None:
        """Handle the end of a resident's `opened` task, or of its `loaded` task."""
        if task.cancelled():
            return
        error = task.exception()
        if isinstance(error, FilesChangedError | ModelDeletedError):
            # No failure is recorded, since a later request may find other files.
            self.dismiss(resident, error.message)
        elif error:
            self._fail(resident, describe(error))
        elif task is resident.opened:
            self._working_set = task.result().working_set
        elif task is resident.loaded and resident in self.residents:
            resident.state = State.LOADED
            resident.turn.begin(self._settings.queue_timeout)
            self.failures.pop(resident.entry.key, None)
            self._on_change(resident.entry)
        self._reconcile()

    def _on_exit(self, resident: Resident) -> None:
        """Handle a worker's exit. It may be called twice for one worker."""
        if resident.worker.crash and not resident.crash_recorded:
            resident.crash_recorded = True
            self.crashes.record(resident.entry.key)
            self._on_crash(resident.entry)
        if not resident.worker.exited.cancelled():
            self._fail(resident, resident.worker.exited.result())
        self._stopping.discard(resident.worker)
        self._reconcile()

    def _fail(self, resident: Resident, reason: str) -> None:
        if resident in self.residents:
            entry = resident.entry
            self.failures[entry.key] = Failure(reason, entry.stamp, entry.settings(self._config))
            self._stop(resident, reason)

    def _stop(self, resident: Resident, reason: str) -> None:
        self.residents.remove(resident)
        # Until it has loaded, it has no work to wind down, and it may be deep in a long call.
        resident.worker.stop(reason, kill=resident.state is not State.LOADED)
        resident.turn.give_way(False)
        resident.granted.set()
        resident.others_shrunk.set()
        resident.has_cache_memory.set()
        resident.set_read_ahead(False)
        self._stopping.add(resident.worker)
        if resident.state is not State.UNLOADED or resident.entry.key in self.failures:
            self._on_change(resident.entry)

    def _reconcile(self) -> None:
        """Stop unused workers, grant room to the queue, share out memory and renew the spare.

        It runs after every change, so that room goes to a waiter before any newcomer.
        """
        if self._closed:
            return
        self._stop_unused()
        giving_way = self._serve_queue()
        self.share_memory()
        giving_way += self._budgets.giving_way
        for resident in self.residents:
            resident.turn.give_way(resident in giving_way)
        self._update_read_ahead()
        self._renew_spare()

    def _stop_unused(self) -> None:
        """Stop the workers that have drained, and those that hold only a tokenizer."""
        unused = [resident for resident in self.residents if not resident.leases]
        tokenizer_only = [resident for resident in unused if resident.state is State.UNLOADED]
        # The latest of those is kept, for a run of /tokenize calls.
        surplus = sorted(tokenizer_only, key=lambda resident: resident.last_used)[:-1]
        for resident in unused:
            if resident.draining.is_set() or resident in surplus:
                self._unload(resident)

    def _renew_spare(self) -> None:
        if not self._keeps_spare or self._spare is not None:
            return
        if self.residents:
            # A spare's imports take the CPU for seconds, so the newest model answers first.
            newest = self.residents[-1]
            if not newest.served or newest.state is State.LOADING:
                return
        with surviving("starting a spare worker"):
            self._spare = WorkerHandle(self._settings.log_level)

    def _serve_queue(self) -> list[Resident]:
        """Grant room in order of arrival. Return the models that must give way to the rest."""
        giving_way: list[Resident] = []
        unserved: list[Resident] = []
        limit = self.memory_limit
        for resident in self.queue:
            if resident.granted.is_set() or self._waits_for_own_model(resident):
                continue
            # Only a model of the other kind may pass one that waits: one of them needs no slot.
            if any(earlier.takes_slot == resident.takes_slot for earlier in unserved):
                continue
            holders = self.with_weights()
            models_max = self._settings.models_max if resident.takes_slot else None
            evicted = make_room(holders, resident.footprint, limit, models_max)
            if evicted is None:
                giving_way += must_give_way(holders, resident.footprint, limit, models_max)
                unserved.append(resident)
            elif evicted and any(self._lacks_memory(earlier) for earlier in unserved):
                # It would take what a model has given up for the earlier one.
                unserved.append(resident)
            else:
                for holder in evicted:
                    self._unload(holder)
                resident.grant(after=list(self._stopping))
                self._on_change(resident.entry)
        return giving_way

    def _lacks_memory(self, resident: Resident) -> bool:
        """Whether it would have no room even if it needed no slot."""
        holders = self.with_weights()
        return make_room(holders, resident.footprint, self.memory_limit, models_max=None) is None

    def share_memory(self) -> None:
        """Tell each chat model how much memory its KV cache and prefix cache may use."""
        self._budgets.share(self.memory_limit - self._media_bytes())

    def tick(self, pressure: Pressure) -> None:
        """Run the watchdogs, respond to memory pressure, and unload the unwanted models."""
        for resident in list(self.residents):
            with surviving("watching a worker"):
                resident.worker.watch(self._settings.stall_timeout)
            if resident.is_unwanted:
                self._unload(resident)
        self._budgets.tick(pressure)
        self._reconcile()

    async def _next_tick(self) -> None:
        await asyncio.sleep(TICK_SECONDS)
        pressure = self._budgets.pressure
        with surviving("reading the memory pressure"):
            pressure = system_pressure()
        self.tick(pressure)

    def _evict_one(self) -> bool:
        """Unload the least recently used idle model. Return whether there was one."""
        idle = [resident for resident in self.residents if resident.idle]
        if idle:
            self._unload(min(idle, key=lambda resident: resident.last_used))
        return bool(idle)

    def _waits_for_own_model(self, resident: Resident) -> bool:
        """Whether it waits for its model's older worker or deletion, and not for room."""
        if any(holder.precedes(resident.entry) for holder in self.with_weights()):
            return True
        # A deletion itself waits for a draining resident, which must therefore finish.
        if resident.draining.is_set():
            return False
        return any(concerns(resident.entry) for concerns in self._deletions)

    def _unload(self, resident: Resident) -> None:
        self._stop(resident, f"{resident.entry.id} was unloaded")
