"""Pulls and deletes the models of a running server."""

import asyncio
import contextlib
import functools
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.location import Location
from mlxserve.hub.catalog.repository import hub_cache
from mlxserve.hub.download import pull_events as events
from mlxserve.hub.names import ForeignNameError
from mlxserve.hub.remove import Removal, plan_removal, remove, require_own_files, require_unneeded
from mlxserve.hub.remove_drafters import DrafterEffects, drafter_effects
from mlxserve.protocol.errors import Fault, ServeError, plain_cause
from mlxserve.router.background import in_thread
from mlxserve.router.hub_search import with_offers
from mlxserve.router.router import Router
from mlxserve.settings.sources import Config, parse_file, read_file

log = logging.getLogger(__name__)

# Each pull has its own threads and connections, and more would only share the same bandwidth.
MAX_PULLS = 4
# How many ended pulls are remembered, so that the page can show their results later.
_REMEMBERED = 20


@dataclass
class Pull:
    """One download's progress. Its thread writes the state and the counts, and the loop reads."""

    name: str
    state: Literal["checking", "waiting", "downloading", "paused", "failed", "done"] = "checking"
    # None leaves it as the model's last pull chose.
    wants_drafter: bool | None = None
    # The id of the drafter that comes with it.
    drafter: str | None = None
    # The bytes to fetch and those received, for the model and for its drafter, by id.
    transfers: dict[str, tuple[int, int]] = field(default_factory=dict)
    error: ServeError | None = None
    # Why its drafter did not come.
    warning: str | None = None
    # What the catalog calls the model, once it is done.
    model: str | None = None
    # Whether it goes on with no client following it.
    is_detached: bool = False
    followers: int = 0
    is_cancelled: bool = False
    task: asyncio.Task[None] | None = None

    @property
    def is_active(self) -> bool:
        return self.task is not None and not self.task.done()

    @property
    def total_bytes(self) -> int:
        return sum(total for total, _ in self.transfers.values())

    @property
    def received_bytes(self) -> int:
        return sum(received for _, received in self.transfers.values())

    def observe(self, event: events.PullEvent) -> None:
        if self.is_cancelled and not isinstance(event, events.PullFinished):
            message = f"the pull of {self.name} was cancelled: pull it again to resume"
            raise events.PullCancelledError(message)
        match event:
            case events.PullWaiting():
                self.state = "waiting"
            case events.DrafterOffered(name, download_bytes=total):
                self.drafter = name
                self._count(name, total, 0)
            case events.DrafterSkipped(name, reason):
                self.warning = f"it came without the drafter that speeds it up: {reason}"
                self._count(name, 0, 0)
            case events.PullStarted(name, total_bytes=total, received_bytes=received):
                self._count(name, total, received)
                self.state = "downloading"
            case events.PullProgress(name, received):
                self._count(name, self.transfers[name][0], received)
            case events.PullFinished(name) if name in self.transfers:
                total, _ = self.transfers[name]
                self._count(name, total, total)

    def _count(self, name: str, total: int, received: int) -> None:
        # Replaced whole, since the loop may be reading it.
        self.transfers = self.transfers | {name: (total, received)}


class Library:
    """The models on disk, as a server changes them. Pulls belong to it, and not to a request."""

    def __init__(self, router: Router) -> None:
        self._router = router
        # By name in lower case, since the Hub ignores case.
        self._pulls: dict[str, Pull] = {}
        # Held while files are deleted, so that no plan is made from a folder that is half gone.
        self._deleting = asyncio.Lock()

    async def pulls(self) -> list[Pull]:
        """The pulls of this run, and the unfinished downloads that were on disk before it."""
        locations = (await self._router.registry.rescan()).locations
        names = await _unfinished(locations)
        unfinished = {name.casefold(): Pull(name, "paused") for name in names}
        for pull in self._pulls.values():
            if pull.is_active and pull.drafter:
                unfinished.pop(pull.drafter.casefold(), None)
        on_disk = {location.name.casefold() for location in locations}
        listed = []
        for name, pull in (unfinished | self._pulls).items():
            # A command may have finished or removed it since.
            if pull.state == "paused" and name not in unfinished:
                continue
            if pull.state == "done" and name not in on_disk:
                continue
            listed.append(pull)
        return listed

    async def judge(self, name: str) -> events.Verdicts:
        """The verdicts on a Hub id and on its drafter. Only their configs are fetched."""
        settings = self._router.config.settings([name])
        cache = await self._destination(name)

        def work() -> events.Verdicts:
            from mlxserve.hub.download.with_drafter import judge_with_drafter

            return judge_with_drafter(name, settings, cache)

        try:
            return await in_thread(work)
        except ForeignNameError as refusal:
            raise await with_offers(self._router, refusal) from None

    async def start(self, name: str, wants_drafter: bool | None = None) -> Pull:
        """Begin or resume the pull of a Hub id, or return the one that is under way."""
        key = name.casefold()
        while (pull := self._pulls.get(key)) and pull.task and pull.is_active:
            if not pull.is_cancelled:
                return pull
            await asyncio.wait([pull.task])
        ended = [other for other, known in self._pulls.items() if not known.is_active]
        if len(self._pulls) - len(ended) >= MAX_PULLS:
            raise ServeError(f"{MAX_PULLS} pulls are under way: wait, or cancel one", Fault.BUSY)
        for other in ended[:-_REMEMBERED]:
            del self._pulls[other]
        pull = self._pulls[key] = Pull(name, wants_drafter=wants_drafter)
        pull.task = asyncio.create_task(self._run(pull))
        return pull

    async def cancel(self, name: str) -> None:
        """Stop a pull, and keep what has arrived. One that has ended is forgotten instead."""
        pull = self._pulls.get(name.casefold())
        if pull is None:
            raise ServeError(f"{name} is not being pulled", Fault.NOT_FOUND, "model")
        if pull.task and pull.is_active:
            pull.is_cancelled = True
            await asyncio.wait([pull.task])
        else:
            del self._pulls[name.casefold()]

    async def plan(
        self, name: str, unfinished: bool | None = None, folder: str | None = None
    ) -> Removal:
        """What deleting this name would delete, by the rules of `mlxserve rm`.

        With `folder`, the name must still mean what is in that folder.
        """
        async with self._deleting:
            return await self._plan(name, unfinished, folder)

    async def drafter_effects(self, removal: Removal) -> DrafterEffects:
        """What a removal would mean for published drafters, and for the models that use them."""
        catalog = await self._router.registry.rescan()
        running = self._router.config
        return await asyncio.to_thread(
            lambda: drafter_effects([removal], catalog, _saved_and_running(running))
        )

    async def delete(self, removal: Removal) -> None:
        """Delete, once the models concerned have finished their requests and unloaded.

        A caller that is cancelled before then has deleted nothing. New requests for those models
        wait meanwhile, or one of them would load a model again just before its files go.
        """
        with self._holding_loads(removal):
            await self._unload(removal)
            await asyncio.shield(self._remove(removal))

    def _holding_loads(self, removal: Removal) -> contextlib.AbstractContextManager[None]:
        return self._router.residency.deleting(functools.partial(_goes_with, removal))

    async def _plan(self, name: str, unfinished: bool | None, folder: str | None) -> Removal:
        catalog = await self._router.registry.rescan()
        entry = None if unfinished else catalog.find(name)
        if entry:
            require_own_files(entry)

        def work() -> Removal:
            removal = plan_removal(catalog, name, unfinished)
            for config in _saved_and_running(self._router.config):
                require_unneeded(removal, catalog, config)
            return removal

        removal = await asyncio.to_thread(work)
        found = removal.location.folder
        # When a model goes, one of the same name in another folder takes its name.
        if folder is not None and folder != str(found):
            message = f"{name} is no longer in {folder}, so nothing was deleted"
            raise ServeError(message, Fault.MODEL_NOT_FOUND, "folder")
        if entry and not entry.path.is_relative_to(found.resolve()):
            raise ServeError(f"the files of {entry.id} are already gone: unload it")
        repository = removal.name.partition("@")[0].casefold()
        for key, pull in self._pulls.items():
            if pull.is_active and key.partition("@")[0] == repository:
                raise ServeError(f"{pull.name} is being pulled: cancel that first")
        return removal

    async def _unload(self, removal: Removal) -> None:
        """Unload the models that a removal takes away. After a timeout or a cancel, they stay."""
        residency = self._router.residency
        leaving = [held for held in residency.residents if _goes_with(removal, held.entry)]
        serving = [resident for resident in leaving if not resident.draining.is_set()]
        try:
            for resident in leaving:
                await residency.unload(resident.entry)
        except ServeError:
            message = f"{removal.name} was not deleted: it is still answering after --queue-timeout"
            raise ServeError(message, Fault.UNAVAILABLE) from None
        finally:
            for resident in serving:
                # Unless a later request has already started the worker that is to follow it.
                if residency.of(resident.entry) == [resident] and not resident.outdated:
                    resident.draining.clear()

    async def _remove(self, planned: Removal) -> None:
        # Held here too, since this goes on if the caller leaves.
        with self._holding_loads(planned):
            async with self._deleting:
                # The disk may have changed while the model finished its requests.
                folder = str(planned.location.folder)
                removal = await self._plan(planned.name, planned.is_download, folder)
                drafters = await self.drafter_effects(removal)
                for each in (removal, *drafters.removals):
                    await asyncio.to_thread(remove, each, self._router.settings)
                    log.info("%s %s", "Discarded" if each.is_download else "Deleted", each.name)
                    self._pulls.pop(each.name.casefold(), None)
                await self._router.registry.rescan()

    async def _run(self, pull: Pull) -> None:
        settings = self._router.config.settings([pull.name])

        def work() -> Path:
            # Imported on the thread, since huggingface_hub is slow to import.
            from mlxserve.hub.download.with_drafter import download_with_drafter

            entry = download_with_drafter(
                pull.name, settings, pull.observe, cache=cache, wants_drafter=pull.wants_drafter
            )
            return entry.path

        log.info("Pulling %s", pull.name)
        try:
            cache = await self._destination(pull.name)
            path = await in_thread(work)
            entries = (await self._router.registry.rescan()).entries
        except events.PullCancelledError as error:
            pull.state, pull.error = "paused", error
        except ForeignNameError as refusal:
            pull.error = await with_offers(self._router, refusal)
            pull.state = "failed"
        except Exception as error:
            pull.state = "failed"
            pull.error = error if isinstance(error, ServeError) else ServeError(plain_cause(error))
        else:
            pull.model = next((entry.id for entry in entries if entry.path == path), pull.name)
            pull.state = "done"
        log.info("%s", pull.error or f"Pulled {pull.name}")
        if pull.warning:
            log.warning("%s: %s", pull.name, pull.warning)

    async def _destination(self, name: str) -> Path:
        """The cache to pull into, which has to be a folder that is served."""
        catalog = await self._router.registry.rescan()
        for location in catalog.locations_named(name.partition("@")[0]):
            if location.in_hub:
                return location.folder.parent
        return _served_cache(self._router.settings.models_dir)


def _served_cache(models_dir: tuple[str, ...]) -> Path:
    """The Hugging Face cache if it is served, or else the first of the folders that are."""
    roots = [Path(root).expanduser().resolve() for root in models_dir]
    cache = hub_cache().resolve()
    if not roots or cache in roots or cache.parent in roots:
        return hub_cache()
    return roots[0]


async def _unfinished(locations: list[Location]) -> list[str]:
    """The names to pull, to finish the downloads among these locations."""
    return await asyncio.to_thread(
        lambda: [location.name_to_resume for location in locations if location.is_unfinished]
    )


def _goes_with(removal: Removal, entry: Entry) -> bool:
    """Whether a model in memory loses its files, or the link that it is served by."""
    return removal.takes_away(entry.path) or (removal.is_link and entry.base.id == removal.name)


def _saved_and_running(running: Config) -> list[Config]:
    """The settings that the next start would read, if they can be read, and those in force."""
    if running.path and running.path.is_file():
        with contextlib.suppress(ServeError):
            return [parse_file(read_file(running.path), running.path, {}), running]
    return [running]
