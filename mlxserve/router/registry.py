"""Resolves the model name in a request to an entry of the catalog."""

import asyncio
import fnmatch

from mlxserve.core.capabilities import TaskName
from mlxserve.core.config import Config
from mlxserve.core.errors import ServeError
from mlxserve.hub.catalog import Catalog, default_folders, scan
from mlxserve.hub.entry import Entry, with_adapters
from mlxserve.hub.names import spellings
from mlxserve.router.residency import Residency


class ModelRegistry:
    """The models that can be served, kept current by rescanning their folders.

    With `only`, the catalog stays as given, and that model answers to any unknown name.
    """

    def __init__(
        self, config: Config, residency: Residency, entries: list[Entry], only: Entry | None
    ) -> None:
        self._config = config
        self._settings = config.settings()
        self._residency = residency
        self._catalog = Catalog(entries)
        self._only = only

    async def rescan(self) -> Catalog:
        """Read the model folders again, and return the new catalog."""
        if not self._only:
            found = await asyncio.to_thread(self._scan)
            # A model whose folder has gone stays listed while it is in memory, to be unloaded.
            keys = {entry.key for entry in found.entries}
            held = [resident.entry for resident in self._residency.with_weights()]
            gone = {entry.id: entry for entry in held if entry.key not in keys}
            entries = [entry for entry in found.entries if entry.id not in gone]
            self._catalog = Catalog([*entries, *gone.values()], found.warnings)
        return self._catalog

    async def find(self, name: str | None, exact: bool = False) -> Entry:
        """Return the model that a name means. Only the full name of one in memory skips a rescan.

        With `exact`, not even the only model answers to a name that is not its own.
        """
        known = self._lookup(name) if name else None
        if self._only and not known and not (name and exact):
            return self._only
        if known and self._residency.holder_of(known):
            return known
        catalog = await self.rescan()
        if not name:
            if len(catalog.entries) == 1:
                return catalog.entries[0]
            raise ServeError("`model` is required: GET /v1/models lists the names", field="model")
        # A guess comes last, so that it never takes a name from a model or from --alias.
        return self._lookup(name) or catalog.require(self._resolve_alias(name))

    async def find_for(self, task: TaskName, name: str | None) -> Entry:
        """Like `find`, but with no name it returns the one model for this task, if there is one."""
        if not name and not self._only:
            able = [entry for entry in (await self.rescan()).entries if entry.task == task]
            if len(able) == 1:
                return able[0]
        return await self.find(name)

    def _scan(self) -> Catalog:
        found = scan(self._settings.models_dir or default_folders())
        return Catalog(with_adapters(found.entries, self._config), found.warnings)

    def _lookup(self, name: str) -> Entry | None:
        return self._catalog.find(name) or self._catalog.find(self._resolve_alias(name))

    def _resolve_alias(self, name: str) -> str:
        for pattern, model in self._settings.alias:
            if fnmatch.filter(spellings(name.casefold()), pattern.casefold()):
                return model
        return name
