"""Replaces a model's worker when the files or the settings that it loaded have changed."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from mlxserve.hub.catalog.entry import stated_task
from mlxserve.protocol.errors import describe
from mlxserve.router.residency.opened_files import FilesState
from mlxserve.router.residency.residency import SHUTTING_DOWN, Residency
from mlxserve.router.residency.resident import Resident, State

log = logging.getLogger(__name__)


class _OnDisk(NamedTuple):
    """The folder that a model's name leads to, and the state of the files that its worker read."""

    path: Path
    files: FilesState


class Reloader:
    """Drains an outdated worker, and loads its model again. `load` takes a model's name."""

    def __init__(self, residency: Residency, load: Callable[[str], Awaitable[None]]) -> None:
        self._residency = residency
        self._load = load
        self._tasks: set[asyncio.Task[None]] = set()
        # What the last poll saw of each worker's files, and the last fault that was logged.
        self._polled: WeakKeyDictionary[Resident, _OnDisk] = WeakKeyDictionary()
        self._logged: WeakKeyDictionary[Resident, str] = WeakKeyDictionary()

    def reload(self, resident: Resident, cause: str) -> None:
        """Have a worker finish its requests and stop, and then load its model again."""
        if resident.draining.is_set():
            return
        resident.outdated = True
        resident.draining.set()
        if resident.state is not State.UNLOADED:
            log.info("%s will reload once its requests end: %s", resident.entry.id, cause)
            self._in_background(self._load_after_exit(resident))

    def load(self, name: str) -> None:
        """Load a model with no request waiting for it. A failure is logged."""
        self._in_background(self._load_or_log(name))

    async def check_files(self, resident: Resident) -> None:
        """Reload a loaded model if its name now leads to other files, and those are whole."""
        if resident.state is State.LOADED and not resident.draining.is_set():
            await self._reload_if_changed(resident, await asyncio.to_thread(_look, resident))

    async def poll(self) -> None:
        """Check every worker's files. A change must last two polls, since a copy takes time."""
        for resident in list(self._residency.residents):
            on_disk = await asyncio.to_thread(_look, resident)
            is_settled = self._polled.get(resident) == on_disk
            self._polled[resident] = on_disk
            if is_settled and resident.state is State.LOADED:
                await self._reload_if_changed(resident, on_disk)
            elif is_settled and resident.state is State.UNLOADED and on_disk.files.is_deleted:
                self._residency.dismiss(resident, f"{resident.entry.id} was deleted")

    async def _reload_if_changed(self, resident: Resident, on_disk: _OnDisk) -> None:
        path, state = on_disk
        # A model whose folder has gone, perhaps with its disk, answers until it is unloaded.
        is_unknown = state.is_deleted or state.stamp is None
        if path == resident.entry.path and (is_unknown or state == resident.files.opened):
            return
        latest = await asyncio.to_thread(resident.entry.latest, stated_task(resident.settings))
        fault = await asyncio.to_thread(latest.why_unloadable)
        if fault is None:
            self.reload(resident, "its files have changed")
        elif self._logged.get(resident) != fault:
            self._logged[resident] = fault
            log.warning(
                "%s keeps its old weights, since its new files cannot load: %s", latest.id, fault
            )

    async def _load_after_exit(self, resident: Resident) -> None:
        await asyncio.shield(resident.worker.exited)
        if resident.outdated:
            await self._load_or_log(resident.entry.id)

    async def _load_or_log(self, name: str) -> None:
        try:
            await self._load(name)
        except Exception as error:
            if describe(error) != SHUTTING_DOWN:
                log.warning("%s did not load after the change: %s", name, describe(error))

    def _in_background(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _look(resident: Resident) -> _OnDisk:
    return _OnDisk(resident.entry.path_now(), resident.files.read_state())
