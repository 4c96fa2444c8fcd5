"""Resolves the model name in a request to an entry of the catalog."""

import asyncio
from dataclasses import replace

from mlxserve.hub.catalog.catalog import Catalog, scan, served_folders
from mlxserve.hub.catalog.entry import Entry, stated_task, with_adapters
from mlxserve.hub.catalog.scanner import Scanner
from mlxserve.hub.names import aliased
from mlxserve.protocol.capabilities import TaskName
from mlxserve.protocol.errors import Fault, ServeError, field_error
from mlxserve.router.background import surviving
from mlxserve.router.reloads import Reloader
from mlxserve.router.residency.residency import Residency
from mlxserve.settings.sources import Config


class ModelRegistry:
    """The models that can be served, kept current by rescanning their folders.

    With `only`, the catalog holds that model and its adapters, and it answers to any unknown name.
    """

    def __init__(
        self, config: Config, residency: Residency, reloader: Reloader, only: Entry | None
    ) -> None:
        self._config = config
        self._residency = residency
        self._reloader = reloader
        self._base = only
        self._catalog = Catalog(with_adapters([only] if only else [], config))
        self._scanner = Scanner()
        # A server follows its models' files. A command keeps one set of weights to its end.
        self.follows_files = False

    @property
    def only(self) -> Entry | None:
        """The model of -m. An --adapter given beside it is the default model in its place."""
        adapted = self._catalog.entries[1:]
        if self._base and adapted and self._config.given.get("adapter"):
            return adapted[0]
        return self._base

    async def rescan(self) -> Catalog:
        """Read what has changed in the model folders, and return the new catalog."""
        if self._base:
            if self.follows_files:
                self._base = await self._latest(self._base)
            self._catalog = Catalog(with_adapters([self._base], self._config))
            return self._catalog
        found = await asyncio.to_thread(self._scan)
        # A model whose folder has gone stays listed while it is in memory, to be unloaded.
        keys = {entry.key for entry in found.entries}
        held = [holder.entry for holder in self._residency.with_weights() if not holder.outdated]
        gone = {entry.id: entry for entry in held if entry.key not in keys}
        entries = [entry for entry in found.entries if entry.id not in gone]
        self._catalog = replace(found, entries=[*entries, *gone.values()])
        return self._catalog

    async def find(self, name: str | None, exact: bool = False) -> Entry:
        """Return the model that a name means. The folders are rescanned unless it is in memory.

        With `exact`, the model of -m does not answer to a name that is not its own.
        """
        known = self._lookup(name) if name else None
        may_substitute = not (name and exact)
        if self.only and (known or may_substitute):
            return await self._find_beside_only(known or self.only)
        # An alias is a link or a revision of its own, which may now lead elsewhere than the id.
        if known and (name == known.id or not known.aliases) and await self._is_current(known):
            return known
        await self.rescan()
        # A scan misses files that were rewritten in place. So before a name is refused, or a worker
        # opens its files, they are read again.
        try:
            entry = self._choose(name)
        except ServeError:
            self._scanner.forget()
        else:
            if await self._is_current(entry):
                return entry
            self._scanner.forget(entry.path)
        await self.rescan()
        return self._choose(name)

    async def find_for(self, task: TaskName, name: str | None) -> Entry:
        """Like `find`, but with no name it returns the one model for this task, if there is one."""
        if not name and not self.only:
            able = [entry for entry in (await self.rescan()).entries if entry.task == task]
            if len(able) == 1:
                return able[0]
        return await self.find(name)

    async def find_diarizer(self, name: str | None) -> Entry | None:
        """Return the diarization model that is named, or else the first that can run, if any.

        It only helps a speech model, so a server of one model looks in the models folders too.
        """
        if self.only:
            catalog = await asyncio.to_thread(self._scan)
        else:
            catalog = await self.rescan()
        able = [entry for entry in catalog.entries if entry.task == "diarization"]
        if not name:
            able.sort(key=lambda entry: (bool(entry.checkpoint.why_unloadable), entry.id))
            return next(iter(able), None)
        named = catalog.find(name) or catalog.find(self._resolve_alias(name))
        if named is None or named.task != "diarization":
            listed = ", ".join(entry.id for entry in able) or "none"
            cause = f"names {name[:200]!r}, and the diarization models here are: {listed}"
            raise field_error("diarization_model", cause, Fault.MODEL_NOT_FOUND)
        return named

    async def _find_beside_only(self, known: Entry) -> Entry:
        if not self.follows_files or await self._is_current(known):
            return known
        return (await self.rescan()).find(known.id) or known

    async def _is_current(self, entry: Entry) -> bool:
        """Whether the model is in memory, and both its worker and `entry` match the disk."""
        holder = self._residency.holder_of(entry)
        if holder is None:
            return False
        if self.follows_files:
            # A loaded model must still answer if there is no thread to be had.
            with surviving("checking a model's files"):
                await self._reloader.check_files(holder)
        opened = holder.files.opened
        return not holder.outdated and (opened is None or opened.stamp == entry.stamp)

    async def _latest(self, entry: Entry) -> Entry:
        """The model of -m as it is on disk, unless that cannot load and its old weights answer."""
        latest = await asyncio.to_thread(entry.latest, stated_task(entry.settings(self._config)))
        if (latest.path, latest.stamp) == (entry.path, entry.stamp):
            return entry
        if latest.why_unloadable() and self._residency.holder_of(entry):
            return entry
        return await asyncio.to_thread(latest.configured, self._config)

    def _scan(self) -> Catalog:
        roots = served_folders(self._config.settings())
        found = scan(roots, self._scanner).configured(self._config)
        return replace(found, entries=with_adapters(found.entries, self._config))

    def _choose(self, name: str | None) -> Entry:
        if name:
            # A guess comes last, so that it never takes a name from a model or from --alias.
            return self._lookup(name) or self._without_paths().require(self._resolve_alias(name))
        answering = [entry for entry in self._catalog.entries if entry.task != "drafter"]
        if len(answering) == 1:
            return answering[0]
        raise field_error("model", "is required: GET /v1/models lists the names")

    def _without_paths(self) -> Catalog:
        """The catalog, with warnings that are fit for any client's error."""
        warnings = ["a models folder is missing, or gave no models: see the server's log"]
        return replace(self._catalog, warnings=warnings if self._catalog.warnings else [])

    def _lookup(self, name: str) -> Entry | None:
        return self._catalog.find(name) or self._catalog.find(self._resolve_alias(name))

    def _resolve_alias(self, name: str) -> str:
        return aliased(name, self._config.settings().alias)
