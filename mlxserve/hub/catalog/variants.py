"""Adds adapters and presets to a catalog of models.

Each is an entry of its own, whose requests go to its model's worker with other defaults.
"""

import contextlib
import fnmatch
import functools
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mlxserve.hub.catalog.catalog import Catalog, UnservedPreset, specific_aliases
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.adapter import Adapter, inspect_adapter
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.presets import Preset, preset_key
from mlxserve.settings.sources import Config

AdapterReader = Callable[[Path], Adapter]


def with_variants(
    catalog: Catalog, config: Config, read_adapter: AdapterReader = inspect_adapter
) -> Catalog:
    """The catalog with each model's adapters after it, and the presets last."""
    entries = []
    for entry in catalog.entries:
        entries.append(entry)
        for folder in _adapter_folders(entry, catalog, config):
            entries.append(entry.adapted(read_adapter(folder), config))
    models = replace(catalog, entries=entries)

    # Many presets have one model, and a look-up goes through every entry.
    id_of = functools.cache(lambda name: _model_id(name, models, config))
    by_id = {entry.id: entry for entry in entries}
    adapters = {(entry.path, entry.adapter.folder): entry for entry in entries if entry.adapter}
    owners = _owners(entries)
    presets, unserved = [], {}
    for key, preset in config.presets.items():
        model_id = id_of(preset.model)
        cause = _collision(preset.name, owners, config) or _why_no_model(preset, model_id, config)
        if cause:
            unserved[key] = UnservedPreset(preset.name, cause)
        elif model_id not in by_id:
            cause = f"its model is {model_id}, which this server does not have"
            unserved[key] = UnservedPreset(preset.name, cause, is_mistake=False)
        else:
            presets.append(_preset_entry(preset, by_id[model_id], adapters, read_adapter))
    presets.sort(key=lambda entry: entry.id.casefold())
    entries += presets
    warnings = catalog.warnings + _stray_adapters(catalog, entries)
    return replace(catalog, entries=entries, warnings=warnings, unserved_presets=unserved)


def has_variants(catalog: Catalog, config: Config) -> bool:
    """Whether `with_variants` could add anything."""
    found = catalog.adapter_folders or any(entry.found_adapters for entry in catalog.entries)
    return bool(found or config.presets or config.adapter_names())


def name_collision(name: str, catalog: Catalog, config: Config) -> str | None:
    """What else a preset's name already means, if anything."""
    others = [entry for entry in catalog.entries if not entry.preset]
    return _collision(name, _owners(others), config)


def _adapter_folders(entry: Entry, catalog: Catalog, config: Config) -> list[Path]:
    folders = config.settings(entry.names).adapter
    server = config.settings()
    # Those that are set outside any section are for the model of -m alone.
    is_for_one = folders and folders == server.adapter and len(catalog.entries) > 1
    if is_for_one and entry is not catalog.find(server.model or ""):
        folders = ()
    by_name: dict[str, Path] = {}
    for folder in (*map(_absolute, folders), *entry.found_adapters):
        by_name.setdefault(folder.name.casefold(), folder)
    # MODEL:latest means MODEL.
    by_name.pop("latest", None)
    return list(by_name.values())


def _stray_adapters(catalog: Catalog, entries: list[Entry]) -> list[str]:
    """A warning for each adapter in the models folders that no entry has."""
    if not catalog.adapter_folders:
        return []
    served = {entry.adapter.folder.resolve() for entry in entries if entry.adapter}
    with_base = {folder for entry in catalog.entries for folder in entry.found_adapters}
    warnings = []
    for folder in catalog.adapter_folders:
        if folder.resolve() in served:
            continue
        if folder in with_base:
            cause = f"MODEL:{folder.name} means something else, so rename its folder"
        else:
            cause = "its config names no model that is here, so list it in its model's `adapter`"
        warnings.append(f"the adapter in {folder} is not served: {cause}")
    return warnings


def _owners(entries: list[Entry]) -> dict[str, str]:
    """The id of the model that has each name."""
    return {preset_key(name): entry.id for entry in entries for name in entry.names}


def _collision(name: str, owners: dict[str, str], config: Config) -> str | None:
    key = preset_key(name)
    if key in owners:
        return f"its name is taken by the model {owners[key]}"
    for pattern, model in specific_aliases(config.settings().alias):
        if fnmatch.fnmatchcase(key, preset_key(pattern)) and preset_key(model) != key:
            return f"its name is taken by the alias {pattern}={model}"
    return None


def _model_id(name: str, models: Catalog, config: Config) -> str | None:
    """The id of the model that a preset names. It is found as a section's is."""
    entry = models.find(name)
    if entry:
        return entry.id
    if config.resolved.find is None:
        return None
    with contextlib.suppress(ServeError):
        found = config.resolved.find(name, config)[0]
        entry = models.find(found)
        return entry.id if entry else found
    return None


def _why_no_model(preset: Preset, model_id: str | None, config: Config) -> str | None:
    if model_id:
        return None
    if preset_key(preset.model) in config.presets:
        return f"its `model`, {preset.model}, is a preset: name a model"
    return f"its `model`, {preset.model}, is not among those that `mlxserve list` shows"


def _preset_entry(
    preset: Preset,
    model: Entry,
    adapters: dict[tuple[Path, Path], Entry],
    read_adapter: AdapterReader,
) -> Entry:
    """`adapters` has the adapters' own entries, by their model's folder and theirs."""
    if not preset.values.get("adapter"):
        return model.with_preset(preset, None)
    folder = _absolute(preset.values["adapter"][0])
    listed = adapters.get((model.path, folder))
    if listed:
        # Its section applies, such as the chat template that it was trained with.
        return listed.with_preset(preset, None)
    return model.with_preset(preset, read_adapter(folder))


def _absolute(name: str) -> Path:
    """Make a path absolute without resolving links, so that a link can rename an adapter."""
    return Path(os.path.normpath(Path(name).expanduser().absolute()))
