"""Resolves the model name in a request to an entry of the catalog."""

import asyncio
from dataclasses import replace

from mlxserve.hub.catalog.catalog import Catalog, scan, served_folders
from mlxserve.hub.catalog.entry import Entry, with_adapters
from mlxserve.hub.catalog.scanner import Scanner
from mlxserve.hub.names import aliased
from mlxserve.protocol.capabilities import TaskName
from mlxserve.protocol.errors import ServeError
from mlxserve.router.residency.residency import Residency
from mlxserve.settings.sources import Config


class ModelRegistry:
    """The models that can be served, kept current by rescanning their folders.

    With `only`, the catalog holds that model and its adapters, and it answers to any unknown name.
    """

    def __init__(
        self, config: Config, residency: Residency, entries: list[Entry], only: Entry | None
    ) -> None:
        self._config = config
        self._residency = residency
        self._catalog = Catalog(entries)
        self._only = only
        self._scanner = Scanner()

    async def rescan(self) -> Catalog:
        """Read what has changed in the model folders, and return the new catalog."""
        if not self._only:
            found = await asyncio.to_thread(self._scan)
            # A model whose folder has gone stays listed while it is in memory, to be unloaded.
            keys = {entry.key for entry in found.entries}
            held = [resident.entry for resident in self._residency.with_weights()]
            gone = {entry.id: entry for entry in held if entry.key not in keys}
            entries = [entry for entry in found.entries if entry.id not in gone]
            self._catalog = replace(found, entries=[*entries, *gone.values()])
        elif not self._only.adapter:
            self._catalog = Catalog(with_adapters([self._only], self._config))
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
        await self.rescan()
        try:
            entry = self._choose(name)
        except ServeError:
            self._scanner.forget()
        else:
            if self._residency.holder_of(entry):
                return entry
            # A worker is about to open its files, which may have been rewritten in place.
            self._scanner.forget(entry.path)
        await self.rescan()
        return self._choose(name)

    async def find_for(self, task: TaskName, name: str | None) -> Entry:
        """Like `find`, but with no name it returns the one model for this task, if there is one."""
        if not name and not self._only:
            able = [entry for entry in (await self.rescan()).entries if entry.task == task]
            if len(able) == 1:
                return able[0]
        return await self.find(name)

    def _scan(self) -> Catalog:
        roots = served_folders(self._config.settings())
        found = scan(roots, self._scanner).configured(self._config)
        return replace(found, entries=with_adapters(found.entries, self._config))

    def _choose(self, name: str | None) -> Entry:
        if name:
            # A guess comes last, so that it never takes a name from a model or from --alias.
            return self._lookup(name) or self._catalog.require(self._resolve_alias(name))
        answering = [entry for entry in self._catalog.entries if entry.task != "drafter"]
        if len(answering) == 1:
            return answering[0]
        raise ServeError("`model` is required: GET /v1/models lists the names", field="model")

    def _lookup(self, name: str) -> Entry | None:
        return self._catalog.find(name) or self._catalog.find(self._resolve_alias(name))

    def _resolve_alias(self, name: str) -> str:
        return aliased(name, self._config.settings().alias)
