"""The files that a worker has read, and whether they are still the ones on disk."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from mlxserve.hub.catalog.drafter_choice import published_state, takes_any_drafter
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.contents import file_states, stamp
from mlxserve.hub.checkpoint.weights import find_weights
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.router.process.handle import WorkerLostError
from mlxserve.settings.declared import Settings


class FilesChangedError(WorkerLostError):
    """A model's files changed while its worker read them. Another worker can start afresh."""


class ModelDeletedError(ServeError):
    """A model's weights were deleted after a request had found it."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} was deleted before it could load", Fault.MODEL_NOT_FOUND, "model")


@dataclass(frozen=True)
class FilesState:
    """What is on disk for a model at one moment. A stamp is None if its folder is unreadable."""

    stamp: int | None
    drafter_stamp: int | None = None
    is_deleted: bool = False


class OpenedFiles:
    """The checkpoint, adapter and drafter of one worker.

    A worker reads them at two times, and names its disk cache after them. So it may serve only if
    they stayed the same from its first read to its last.
    """

    def __init__(self, entry: Entry, settings: Settings) -> None:
        self._entry = entry
        self._settings = settings
        self._drafter: Path | None = None
        if settings.speculation and entry.task == "chat" and settings.draft_model:
            self._drafter = Path(settings.draft_model)
        # As they were when the worker began to read.
        self.opened: FilesState | None = None

    def read_state(self) -> FilesState:
        """Look at the disk. This blocks."""
        entry = self._entry
        try:
            return FilesState(
                entry.stamp_now(),
                self._drafter_stamp(),
                is_deleted=bool(entry.checkpoint.stored_bytes) and not find_weights(entry.path),
            )
        except OSError:
            return FilesState(None)

    @contextlib.asynccontextmanager
    async def reading(self) -> AsyncIterator[None]:
        """Guard a block in which the worker reads them. Raises if they have changed or gone."""
        state, changed_before = await asyncio.to_thread(self._look)
        self.opened = self.opened or state
        self._require_same(state)
        try:
            yield
        except ServeError as error:
            self._require_same(await asyncio.to_thread(self.read_state))
            self._hide_paths(error)
            raise
        state, changed_after = await asyncio.to_thread(self._look)
        self._require_same(state)
        if changed_after != changed_before:
            raise self._changed()

    def _drafter_stamp(self) -> int | None:
        """Stands for the drafter that is named, or else for the published ones that are here."""
        if self._drafter:
            return stamp(self._drafter)
        return published_state(self._entry.path) if takes_any_drafter(self._settings) else None

    def _look(self) -> tuple[FilesState, list[int]]:
        """Their state, and their ctimes. Only those show a file that was swapped and put back."""
        times = []
        for folder in filter(None, (*self._entry.folders, self._drafter)):
            with contextlib.suppress(OSError):
                times += [status.st_ctime_ns for status in file_states(folder).values()]
        return self.read_state(), times

    def _hide_paths(self, error: ServeError) -> None:
        """Replace their full paths in an error by their names, since any client may read it."""
        entry, settings = self._entry, self._settings
        names = {str(entry.path): entry.id}
        for path in (*entry.folders[1:], self._drafter, settings.chat_template, settings.hostfile):
            if path:
                names[str(Path(path).expanduser())] = Path(path).name
        error.hide_paths(names)

    def _require_same(self, state: FilesState) -> None:
        if state.is_deleted:
            raise ModelDeletedError(self._entry.id) from None
        if state != self.opened:
            raise self._changed() from None

    def _changed(self) -> FilesChangedError:
        message = f"the files of {self._entry.id} changed while it was loading: try again"
        return FilesChangedError(message, Fault.UNAVAILABLE)
