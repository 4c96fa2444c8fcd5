"""Finds the models on disk and names them. It only reads folders, and never loads anything."""

import contextlib
import difflib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.location import Location
from mlxserve.hub.catalog.pairing import DrafterFinder
from mlxserve.hub.catalog.repository import hub_cache
from mlxserve.hub.catalog.scanner import Identity, Scanner
from mlxserve.hub.checkpoint.adapter import inspect_adapter
from mlxserve.hub.checkpoint.files import read_json
from mlxserve.hub.names import (
    USE_MLX,
    aliased,
    ambiguous,
    gguf_refusal,
    hub_id,
    short_name,
    spellings,
    stock_task,
)
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.settings.declared import Settings
from mlxserve.settings.presets import preset_key
from mlxserve.settings.sources import Config


@dataclass(frozen=True)
class UnservedPreset:
    """A preset of the settings that has no entry, and why."""

    name: str
    cause: str
    # Otherwise it is only for another model than the one of -m.
    is_mistake: bool = True

    @property
    def message(self) -> str:
        return f"the preset {self.name} is not served: {self.cause}"


@dataclass(frozen=True)
class Catalog:
    """The result of a scan: the servable models, and every location that was found."""

    entries: list[Entry]
    # Why a folder gave no models.
    warnings: list[str] = field(default_factory=list)
    locations: list[Location] = field(default_factory=list)
    unreadable: dict[Path, OSError] = field(default_factory=dict)
    # By `preset_key`. `variants.py` fills it, and adds the entries of adapters and presets.
    unserved_presets: dict[str, UnservedPreset] = field(default_factory=dict)
    # Every adapter's folder in the models folders, whether or not its base is here.
    adapter_folders: list[Path] = field(default_factory=list)

    @property
    def models(self) -> list[Entry]:
        """The entries to choose from when none is named: no adapter or preset changes that."""
        return [entry for entry in self.entries if not entry.parent]

    def preset_warnings(self) -> list[str]:
        return [preset.message for preset in self.unserved_presets.values() if preset.is_mistake]

    def refuse_unserved_preset(self, name: str) -> None:
        """Raise if a name is of a preset that has no entry, so that no model answers for it."""
        preset = self.unserved_presets.get(preset_key(name))
        if preset and not self.find(name):
            raise ServeError(preset.message, Fault.MODEL_NOT_FOUND, "model")

    def configured(self, config: Config) -> "Catalog":
        """This catalog, with the task and the drafter that each model's settings give it."""
        config.resolve_sections(self.section_model)
        finder = DrafterFinder(lambda name: self._folder_of(name, config.settings()))
        return replace(self, entries=[entry.configured(config, finder) for entry in self.entries])

    def section_model(self, section: str, config: Config) -> list[str]:
        """The names of the model that a section of the settings means, as a request's would."""
        base, _, adapter = section.rpartition(":")
        found = {folder.name.casefold() for folder in self.adapter_folders}
        if base and adapter.casefold() in config.adapter_names() | found and not self.find(section):
            return [f"{name}:{adapter}" for name in self.section_model(base, config)]
        # A catch-all alias is left out, or it would give a deleted model's section to another.
        aliases = specific_aliases(config.settings().alias)
        return (self.find(section) or self.require(aliased(section, aliases))).names

    def _folder_of(self, name: str, settings: Settings) -> str:
        """The folder of the model that a setting names, or else the name. Nothing is pulled."""
        path = Path(name).expanduser()
        if path.is_dir():
            if (path / "config.json").exists():
                return str(path)
            return next((str(entry.path) for entry in scan([path]).entries), name)
        wanted = hub_id(name) or name
        with contextlib.suppress(ServeError):
            return str((self.find(wanted) or scan(known_folders(settings)).require(wanted)).path)
        return name

    def find(self, name: str) -> Entry | None:
        """The model with this id or alias. An exact match beats one in another case."""
        for form in spellings(name):
            for entry in self.entries:
                if form in entry.names:
                    return entry
            for entry in self.entries:
                if form.casefold() in map(str.casefold, entry.names):
                    return entry
        return None

    def guess(self, name: str) -> Entry | None:
        """The model that a short name or one of OpenAI's means. Raises if it could mean several."""
        wanted = spellings(name)[-1].casefold()
        candidates = [
            entry
            for entry in self.entries
            if wanted in map(short_name, map(str.casefold, entry.names))
        ]
        # A new preset must not make a model's short name ambiguous.
        candidates = [entry for entry in candidates if not entry.preset] or candidates
        if not candidates:
            task = stock_task(wanted)
            candidates = [entry for entry in self.models if entry.task == task]
        if len(candidates) > 1:
            ids = [entry.id for entry in candidates]
            raise ServeError(ambiguous(name, ids), Fault.MODEL_NOT_FOUND, "model")
        return next(iter(candidates), None)

    def require(self, name: str) -> Entry:
        """The model that `find` or else `guess` gives. Raises `not_found` if neither does."""
        self.refuse_unserved_preset(name)
        entry = self.find(name) or self.guess(name)
        if entry is None:
            raise self.not_found(name)
        return entry

    def locations_named(self, name: str) -> list[Location]:
        """The locations with exactly this name, or else those with it in any case."""
        for form in spellings(name):
            loose = [found for found in self.locations if found.name.casefold() == form.casefold()]
            if loose:
                return [found for found in loose if found.name == form] or loose
        return []

    def not_found(self, name: str) -> ServeError:
        """Make the error for an unknown name, with the nearest names as advice."""
        if any(location.is_gguf for location in self.locations_named(name)):
            return ServeError(gguf_refusal(name), Fault.MODEL_NOT_FOUND, "model")
        ids = [entry.id for entry in self.entries]
        near = _near_names(name[:200], ids)
        if near:
            advice = f"did you mean {', '.join(near)}?"
        elif len(ids) > 5:
            advice = f"it has {', '.join(ids[:5])} and more"
        elif ids:
            advice = f"it has {', '.join(ids)}"
        else:
            advice = "it is empty"
        message = "; ".join([f"no model {name[:200]!r} in the catalog", *self.warnings, advice])
        return ServeError(message, Fault.MODEL_NOT_FOUND, "model")


def specific_aliases(aliases: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """The aliases but for any catch-all, which is only for the names that mean nothing else."""
    return [(pattern, model) for pattern, model in aliases if pattern.strip("*/")]


def _near_names(name: str, ids: list[str]) -> list[str]:
    """Up to three ids that resemble `name`, the closest first."""

    def closeness(candidate: str) -> float:
        wanted, whole = name.casefold(), candidate.casefold()
        if wanted in whole:
            return 1.0
        forms = (whole, whole.rpartition("/")[2])
        return max(difflib.SequenceMatcher(None, wanted, form).ratio() for form in forms)

    return [
        candidate
        for candidate in sorted(ids, key=closeness, reverse=True)[:3]
        if closeness(candidate) >= 0.6
    ]


def converted_folder() -> Path:
    """Where `convert` puts a model, if it is given no output and no models folder."""
    return Path.home() / ".local" / "share" / "mlxserve" / "models"


def default_folders() -> list[Path]:
    """The folders to serve when none is named: the Hugging Face cache, LM Studio's, and ours."""
    pointer = Path.home() / ".lmstudio-home-pointer"
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache" / "lm-studio"]
    with contextlib.suppress(OSError, ValueError):
        homes.insert(0, Path(pointer.read_text().strip()))
    folders = [home / "models" for home in homes]
    with contextlib.suppress(OSError, ServeError, KeyError, TypeError):
        # LM Studio lets its user move the models.
        home = next(filter(Path.is_dir, homes), homes[0])
        folders.insert(0, Path(read_json(home / "settings.json")["downloadsFolder"]))
    studio = [folder for folder in folders if os.access(folder, os.F_OK)][:1]
    return [hub_cache(), *studio, *_existing([converted_folder()])]


def scan_served(config: Config) -> Catalog:
    """Scan the folders that `mlxserve serve` would offer."""
    return scan(served_folders(config.settings())).configured(config)


def scan_known(config: Config) -> Catalog:
    """Scan for every model that a command can name."""
    return scan(known_folders(config.settings())).configured(config)


def served_folders(settings: Settings) -> list[str | Path]:
    """The folders that are named, or else those of the default ones that exist by now."""
    return list(settings.models_dir or _existing(default_folders()))


def known_folders(settings: Settings) -> list[str | Path]:
    """The folders that are served, and the one that models are pulled into."""
    defaults = [hub_cache()] if settings.models_dir else default_folders()
    return [*settings.models_dir, *_existing(defaults)]


def _existing(folders: list[Path]) -> list[Path]:
    """Drop the default folders that do not exist. An unreadable one stays, to be reported."""

    def exists(folder: Path) -> bool:
        try:
            folder.lstat()
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return True

    return list(filter(exists, folders))


def scan(roots: Iterable[str | Path], scanner: Scanner | None = None) -> Catalog:
    """Find the models in these folders. Pass the same `scanner` again to make that cheap.

    A second path to the same model becomes an alias, and a second model with the same name gets its
    root's name as a prefix.
    """
    folders = dict.fromkeys(Path(path).expanduser().absolute() for path in roots)
    found, unreadable = (scanner or Scanner()).walk(folders)
    entries: dict[Identity, Entry] = {}
    locations: dict[str, Location] = {}
    unservable: list[Location] = []
    adapter_folders: list[Path] = []
    for location, identity, entry in found:
        if location.is_adapter:
            adapter_folders.append(location.folder)
            continue
        if identity is None or entry is None:
            unservable.append(location)
            continue
        name = location.name
        if identity not in entries:
            while name in locations:
                name = f"{location.root.name}/{name}"
            if name != location.name:
                entry, location = replace(entry, id=name), replace(location, name=name)
            entries[identity] = entry
        elif name not in locations:
            first = entries[identity]
            entries[identity] = replace(first, aliases=[*first.aliases, name])
        locations.setdefault(name, location)
    warnings = [unreadable_because(folder, error) for folder, error in unreadable.items()]
    only_gguf = {location.root for location in unservable if location.is_gguf}
    only_gguf -= {location.root for location in locations.values()}
    warnings += [
        f"the models in {root} are GGUF, which mlxserve does not read: {USE_MLX}"
        for root in sorted(only_gguf)
    ]
    models = sorted(entries.values(), key=lambda entry: entry.id.casefold())
    return Catalog(
        _with_found_adapters(models, adapter_folders),
        warnings,
        [*locations.values(), *unservable],
        unreadable,
        adapter_folders=adapter_folders,
    )


def _with_found_adapters(models: list[Entry], folders: list[Path]) -> list[Entry]:
    """Give each model the adapters whose configs name it, by its name or by its folder."""
    catalog = Catalog(models)
    by_path = {str(entry.path): entry for entry in models}
    found: dict[str, tuple[Path, ...]] = {}
    for folder in folders:
        config = inspect_adapter(folder).config
        # mlx-lm's field, and PEFT's.
        name = config.get("model") or config.get("base_model_name_or_path")
        if not isinstance(name, str) or not name.isprintable():
            continue
        base = catalog.find(name) or by_path.get(os.path.realpath(folder.parent / name))
        if base:
            found[base.id] = (*found.get(base.id, ()), folder)
    return [
        replace(entry, found_adapters=found[entry.id]) if entry.id in found else entry
        for entry in models
    ]


def unreadable_because(folder: Path, error: OSError) -> str:
    """The message for a folder that a scan could not read."""
    if isinstance(error, FileNotFoundError):
        return f"the folder {folder} does not exist"
    return f"the folder {folder} cannot be read ({error.strerror})"
