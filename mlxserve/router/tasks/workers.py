"""Calls to a model's worker that are the same for every task."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, TypeVar

from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol import wire
from mlxserve.protocol.stages import Stage
from mlxserve.router.process.handle import Channel
from mlxserve.router.process.retry import retried
from mlxserve.router.record import current_record, unrecorded
from mlxserve.router.residency.opened_files import FilesChangedError
from mlxserve.router.residency.residency import Residency
from mlxserve.router.residency.resident import Resident, State

T = TypeVar("T")


class WorkerClient:
    """Talks to a model's worker, starting it if need be and holding a lease meanwhile."""

    def __init__(self, residency: Residency) -> None:
        self._residency = residency

    def expect_load(self, entry: Entry) -> contextlib.AbstractContextManager[None]:
        """Mark a block that is going to need the model's weights, so that they are read ahead."""
        return self._residency.expect_load(entry)

    @contextlib.asynccontextmanager
    async def connect(self, entry: Entry) -> AsyncIterator[tuple[Resident, Channel]]:
        """Lease the model's worker in its turn, and open a channel once it has its tokenizer."""
        await self._residency.wait_for_turn(entry)
        with self._residency.lease(entry) as resident, resident.worker.channel() as channel:
            await _as_loading(resident.opened)
            yield resident, channel

    async def ask(self, entry: Entry, command: wire.Command, expected: type[T]) -> T:
        """Send a command that needs no weights, such as tokenizing, and return its answer."""

        async def attempt() -> T:
            async with self.connect(entry) as (_, channel):
                return await channel.ask(command, expected)

        return await retried(attempt)

    async def describe(self, entry: Entry) -> wire.Opened:
        """Return what the worker reads from the checkpoint, without loading its weights."""
        with self._lease(entry) as resident:
            return await _as_loading(resident.opened)

    async def load(self, entry: Entry) -> None:
        """Load the model's weights ahead of any request."""
        try:
            await self._load(entry)
        except FilesChangedError:
            await self._load(entry)

    async def hold(self, entry: Entry) -> None:
        """Load the model and keep it in memory, until it is unloaded or its worker dies."""
        with self._lease(entry) as resident:
            with unrecorded(), self.expect_load(entry):
                await asyncio.shield(resident.opened)
                await self.ensure_loaded(resident)
            unloading = asyncio.create_task(resident.draining.wait())
            ends: list[asyncio.Future[Any]] = [unloading, resident.worker.exited]
            resident.holds += 1
            try:
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            finally:
                resident.holds -= 1
                unloading.cancel()

    async def ensure_loaded(self, resident: Resident) -> None:
        """Wait for room and then for the weights. The caller holds a lease."""
        if resident.state is not State.LOADED:
            with current_record().during(Stage.WAITING):
                await self._residency.wait_for_room(resident)
        await _as_loading(resident.loaded)

    async def wait_for_cache_memory(self, resident: Resident) -> None:
        """Wait until the other models leave this one the memory to run a sequence."""
        await self._residency.wait_for_cache_memory(resident)

    def record_success(self, entry: Entry) -> None:
        """Note that the model completed a request, which ends its run of crashes."""
        self._residency.crashes.reset(entry.key)

    async def _load(self, entry: Entry) -> None:
        with self.expect_load(entry), self._lease(entry) as resident:
            resident.load_requested = True
            await _as_loading(resident.opened)
            await self.ensure_loaded(resident)

    def _lease(self, entry: Entry) -> contextlib.AbstractContextManager[Resident]:
        entry.require_runnable()
        return self._residency.lease(entry)


async def _as_loading(step: asyncio.Task[T]) -> T:
    """Wait for a step of a load, which goes on if the request leaves, and record any wait."""
    if step.done():
        return step.result()
    with current_record().during(Stage.LOADING):
        return await asyncio.shield(step)
