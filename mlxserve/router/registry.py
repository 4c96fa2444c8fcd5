"""Resolves the model name in a request to an entry of the catalog."""

import asyncio
from dataclasses import replace
from pathlib import Path

from mlxserve.hub.catalog.catalog import Catalog, scan, served_folders, specific_aliases
from mlxserve.hub.catalog.entry import Entry, stated_task
from mlxserve.hub.catalog.scanner import Scanner
from mlxserve.hub.catalog.variants import has_variants, with_variants
from mlxserve.hub.checkpoint.adapter import Adapter, inspect_adapter
from mlxserve.hub.names import aliased
from mlxserve.protocol.capabilities import TaskName
from mlxserve.protocol.errors import Fault, ServeError, field_error
from mlxserve.router.background import surviving
from mlxserve.router.reloads import Reloader
from mlxserve.router.residency.residency import Residency
from mlxserve.settings.presets import preset_key
from mlxserve.settings.sources import Config


class ModelRegistry:
    """The models that can be served, kept current by rescanning their folders.

    With `only`, the catalog holds one model with its adapters and presets, and `only`, which is any
    of those, answers to any unknown name.
    """

    def __init__(
        self, config: Config, residency: Residency, reloader: Reloader, only: Entry | None
    ) -> None:
        self._config = config
        self._residency = residency
        self._reloader = reloader
        self._base = only.base.configured(config) if only else None
        self._only_variant = only.id if only and only.parent else None
        self._catalog = with_variants(Catalog([self._base] if self._base else []), config)
        self._scanner = Scanner()
        # A server follows its models' files. A command keeps one set of weights to its end.
        self.follows_files = False

    @property
    def only(self) -> Entry | None:
        """The model of -m. An --adapter given beside it is the default model in its place."""
        if self._only_variant:
            return self._catalog.find(self._only_variant) or self._base
        if self._base and self._config.given.get("adapter"):
            return self._catalog.entries[1]
        return self._base

    @property
    def catalog(self) -> Catalog:
        """The catalog as it was last scanned."""
        return self._catalog

    async def rescan(self) -> Catalog:
        """Read what has changed in the model folders, and return the new catalog."""
        if self._base:
            if self.follows_files:
                self._base = await self._latest(self._base)
            self._catalog = await self._with_variants(Catalog([self._base]))
            return self._catalog
        found = await asyncio.to_thread(self._scan)
        # Models first, so that one that is kept keeps its presets too.
        found = self._with_gone(found, [entry for entry in self._held() if not entry.parent])
        self._catalog = self._with_gone(await self._with_variants(found), self._held())
        return self._catalog

    def _held(self) -> list[Entry]:
        # Not those that are still loading, which fail if their files have gone.
        holders = self._residency.loaded()
        return [held.entry for held in holders if not held.outdated and not held.entry.preset]

    def _with_gone(self, found: Catalog, held: list[Entry]) -> Catalog:
        """A model whose folder has gone stays listed while it is in memory, to be unloaded."""
        keys = {entry.key for entry in found.entries}
        gone = {entry.id: entry for entry in held if entry.key not in keys}
        entries = [entry for entry in found.entries if entry.id not in gone]
        return replace(found, entries=[*entries, *gone.values()])

    async def _with_variants(self, models: Catalog) -> Catalog:
        config = self._config
        if not has_variants(models, config):
            return models
        while True:
            presets = config.presets
            found = await asyncio.to_thread(with_variants, models, config, self._read_adapter)
            # Or else an edit was applied meanwhile, and this would bring the old presets back.
            if presets is config.presets:
                return found

    def _read_adapter(self, folder: Path) -> Adapter:
        """An adapter as it is on disk, unless that is broken and its old weights are in memory.

        A training run saves over its adapter again and again, and each save takes a moment.
        """
        latest = inspect_adapter(folder)
        if latest.fault is None:
            return latest
        for entry in self._catalog.entries:
            if entry.adapter and entry.adapter.folder == folder and not entry.adapter.fault:
                holder = self._residency.holder_of(entry)
                if holder and (holder.entry.adapter or str(folder) in holder.worker.stats.adapters):
                    return entry.adapter
        return latest

    async def find(self, name: str | None, exact: bool = False) -> Entry:
        """Return the model that a name means. The folders are rescanned unless it is in memory.

        With `exact`, the model of -m does not answer to a name that is not its own.
        """
        known = self._lookup(name) if name else None
        may_substitute = not (name and (exact or self._is_unserved_preset(name)))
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
            models = (await self.rescan()).models
            able = [entry for entry in models if entry.task == task]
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
        able = [entry for entry in catalog.models if entry.task == "diarization"]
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
                if await _has_new_adapter(entry):
                    return False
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
        return scan(roots, self._scanner).configured(self._config)

    def _choose(self, name: str | None) -> Entry:
        if name:
            # A guess comes last, so that it never takes a name from a model or from --alias.
            return self._lookup(name) or self._without_paths().require(self._resolve_alias(name))
        answering = [entry for entry in self._catalog.models if entry.task != "drafter"]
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
        """The model of the first alias that matches. A catch-all must not hide a broken preset."""
        if preset_key(name) in self._config.presets:
            return aliased(name, specific_aliases(self._config.settings().alias))
        return aliased(name, self._config.settings().alias)

    def _is_unserved_preset(self, name: str) -> bool:
        return preset_key(self._resolve_alias(name)) in self._catalog.unserved_presets


async def _has_new_adapter(entry: Entry) -> bool:
    """Whether the files of an adapter that its requests name have changed since the last scan."""
    adapter = entry.row_adapter
    if adapter is None:
        return False
    return (await asyncio.to_thread(inspect_adapter, adapter.folder)).stamp != adapter.stamp
