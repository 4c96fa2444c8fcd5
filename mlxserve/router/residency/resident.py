"""The front's record of a model that has a worker."""

import asyncio
import math
import time
from enum import StrEnum
from typing import TypeVar

from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.footprint import PROCESS_BYTES, footprint
from mlxserve.protocol import wire
from mlxserve.protocol.tuning import Tuning
from mlxserve.router.background import surviving
from mlxserve.router.process.handle import WorkerHandle, cache_bytes
from mlxserve.router.process.read_ahead import ReadAhead
from mlxserve.router.residency.opened_files import OpenedFiles
from mlxserve.router.residency.turns import Turn
from mlxserve.settings.changes import needs_reload
from mlxserve.settings.declared import Settings

T = TypeVar("T")

# Allowances are rounded up to this, so that small changes send no message.
_ALLOWANCE_STEP = 2**20
# A load whose requests have all left goes on for this long, in case a client tries again.
_ABANDONED_SECONDS = 2.0


class State(StrEnum):
    """How far a model's weights are loaded."""

    # The worker holds only the tokenizer, which is enough to validate and count a prompt.
    UNLOADED = "unloaded"
    LOADING = "loading"
    LOADED = "loaded"


class Resident:
    """A model and its worker, from the opening of the checkpoint until the worker is stopped."""

    def __init__(
        self,
        entry: Entry,
        worker: WorkerHandle,
        settings: Settings,
        pinned: bool,
        tuning: Tuning | None = None,
    ) -> None:
        self.entry = entry
        self.settings = settings
        self.worker = worker
        worker.name = entry.id
        self.files = OpenedFiles(entry, settings)
        self.state = State.UNLOADED
        self.crash_recorded = False

        # How it is used.
        self.leases = 0
        # How many of those belong to conversations, which need it again at their next turn.
        self.holds = 0
        # The ids that it was leased by: its model's, and those of adapters and presets.
        self.names_used: set[str] = set()
        # Whether any lease on it has ended.
        self.served = False
        self.last_used = time.monotonic()
        self.idle_timeout = settings.idle_timeout or None
        self.turn = Turn()
        self._tuning = tuning
        self._always_pinned = pinned
        # Whether a load was asked for with no request, so that it goes on if the caller leaves.
        self.load_requested = False

        # How it leaves. Once draining, it takes no new leases, and stops when the last one ends.
        self.draining = asyncio.Event()
        # Whether it drains only to make way for a worker with new files or settings.
        self.outdated = False

        # The stages of a load, in order. The two events are also set if the worker is stopped.
        self.opened = asyncio.create_task(self._open(settings))
        # Set once there is room for the weights.
        self.granted = asyncio.Event()
        # Set once the other models' caches have given that room back.
        self.others_shrunk = asyncio.Event()
        self.loaded = asyncio.create_task(self._load())
        self._predecessors: list[WorkerHandle] = []
        self._read_ahead: ReadAhead | None = None

        # The memory that its caches may take. The event is set while its oldest sequence fits.
        self._allowance: int | None = None
        self.has_cache_memory = asyncio.Event()
        self.has_cache_memory.set()

    @property
    def pinned(self) -> bool:
        return self._always_pinned or self.settings.pin

    def precedes(self, entry: Entry) -> bool:
        """Whether it is this model's worker, or a draining one whose name now means this model."""
        return self.entry.key == entry.key or (self.entry.id == entry.id and self.draining.is_set())

    @property
    def footprint(self) -> int:
        """The bytes to reserve for the model before it loads."""
        return footprint(self.opened.result().weight_bytes)

    @property
    def fixed_bytes(self) -> int:
        """The bytes that its weights and its process take, without any cache."""
        return self.opened.result().weight_bytes + PROCESS_BYTES

    @property
    def oldest_sequence_bytes(self) -> int:
        """The KV cache that its oldest sequence needs, as last reported."""
        return self.worker.stats.need[0]

    @property
    def reserved_bytes(self) -> int:
        """The bytes that another model's load cannot have.

        Cached prefixes and newer sequences can be dropped for a load, but not the oldest sequence.
        """
        return max(self.footprint, self.fixed_bytes + self.oldest_sequence_bytes)

    @property
    def takes_slot(self) -> bool:
        """Whether it counts towards --models-max.

        Only chat models do, so that transcription or embedding never locks one out.
        """
        return self.entry.task == "chat"

    @property
    def idle(self) -> bool:
        """Whether it has room for weights but no use for them, and so may be evicted."""
        in_use = self.leases or self.pinned or self.turn.lingers
        return self.state is not State.UNLOADED and not in_use

    @property
    def may_give_way(self) -> bool:
        """Whether it may be made to hold new requests back, until it can be evicted."""
        if self.holds:
            return False
        return self.idle or (self.state is State.LOADED and not self.pinned and self.turn.is_over)

    @property
    def is_unwanted(self) -> bool:
        """Whether it has idled out, or is loading for requests that have all left."""
        if self.state is not State.LOADING:
            return not self.leases and self.expires_in == 0
        abandoned = self.idle and not self.load_requested
        return abandoned and time.monotonic() - self.last_used > _ABANDONED_SECONDS

    @property
    def expires_in(self) -> float | None:
        """The seconds until it is unloaded for lack of use, or None for never."""
        if self.pinned or self.idle_timeout is None:
            return None
        if self.leases:
            return self.idle_timeout
        return max(self.idle_timeout - (time.monotonic() - self.last_used), 0)

    @property
    def within_allowance(self) -> bool:
        """Whether its caches, as last reported, take no more than it was last allowed."""
        return self._allowance is None or cache_bytes(self.worker.stats) <= self._allowance

    def reconfigure(self, settings: Settings) -> bool:
        """Follow an edit of the model's settings. Returns whether its worker holds an old value."""
        if settings.idle_timeout != self.settings.idle_timeout:
            self.idle_timeout = settings.idle_timeout or None
        old, self.settings = self.settings, settings
        return needs_reload(old, settings, self.entry.task)

    def allow(self, size: int) -> None:
        """Send the worker its memory allowance, rounded up, if that has changed."""
        size = math.ceil(size / _ALLOWANCE_STEP) * _ALLOWANCE_STEP
        if size != self._allowance:
            self._allowance = size
            self.worker.send(wire.NO_CHANNEL, wire.SetCacheBudget(size))
        if size >= self.oldest_sequence_bytes:
            self.has_cache_memory.set()
        else:
            self.has_cache_memory.clear()

    def set_read_ahead(self, wanted: bool) -> None:
        """Start or stop reading the weights into the page cache."""
        if wanted:
            with surviving("reading ahead"):
                self._read_ahead = self._read_ahead or ReadAhead(self.entry.path)
        elif self._read_ahead:
            self._read_ahead.stop()
            self._read_ahead = None

    def grant(self, after: list[WorkerHandle]) -> None:
        """Load the weights, once these workers have exited and given back their memory."""
        self.state = State.LOADING
        self.turn.begin_loading()
        self._predecessors = after
        self.granted.set()

    async def _open(self, settings: Settings) -> wire.Opened:
        command = wire.Open(str(self.entry.path), settings, self.entry.task, self._tuning)
        async with self.files.reading():
            return await self.worker.ask(command, wire.Opened)

    async def _load(self) -> wire.Loaded:
        await self.granted.wait()
        while self._predecessors:
            await asyncio.shield(self._predecessors.pop().exited)
        await self.others_shrunk.wait()
        async with self.files.reading():
            return await self.worker.ask(wire.Load(), wire.Loaded)


def result_of(task: asyncio.Task[T]) -> T | None:
    """A task's result if it has one yet, or None."""
    if not task.done() or task.cancelled() or task.exception():
        return None
    return task.result()
