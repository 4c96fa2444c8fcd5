"""Finds the models on disk and names them. It only reads folders, and never loads anything."""

import contextlib
import difflib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlxserve.core.errors import Fault, ServeError
from mlxserve.core.settings import Settings
from mlxserve.hub.entry import Entry
from mlxserve.hub.files import find_weights, read_json
from mlxserve.hub.inspect import is_checkpoint
from mlxserve.hub.names import HUB_PREFIX, STOCK_NAMES, ambiguous, short_name, spellings
from mlxserve.hub.repository import PULLING, Repository, hub_cache


@dataclass(frozen=True)
class Location:
    """A folder that a scan found under a name. No link in its paths is resolved."""

    name: str
    # The models folder that it was found under.
    root: Path
    # In a Hub cache, this is the whole repository.
    folder: Path
    # None if it holds nothing that can be served, such as GGUF or a partial download.
    checkpoint: Path | None

    @property
    def in_hub(self) -> bool:
        return self.folder.name.startswith(HUB_PREFIX)

    @property
    def is_unfinished(self) -> bool:
        """Whether a download into it was begun and not finished, by us or by another program."""
        if not self.in_hub:
            return False
        if os.access(self.folder / PULLING, os.F_OK):
            return True
        weights = any(map(find_weights, self.folder.glob("snapshots/*")))
        return not self.checkpoint and (weights or any(self.folder.glob("blobs/*.incomplete")))

    @property
    def is_gguf(self) -> bool:
        """Whether it holds GGUF files and no checkpoint."""
        pattern = "snapshots/**/*.gguf" if self.in_hub else "*.gguf"
        return not self.checkpoint and any(self.folder.glob(pattern))


@dataclass(frozen=True)
class Catalog:
    """The result of a scan: the servable models, and every location that was found."""

    entries: list[Entry]
    # Why a folder gave no models.
    warnings: list[str] = field(default_factory=list)
    locations: list[Location] = field(default_factory=list)
    unreadable: dict[Path, OSError] = field(default_factory=dict)

    def find(self, name: str) -> Entry | None:
        """The model with this id or alias. An exact match beats one in another case."""
        for form in spellings(name):
            exact = (entry for entry in self.entries if form in entry.names)
            folded = form.casefold()
            loose = (entry for entry in self.entries if folded in map(str.casefold, entry.names))
            if entry := next(exact, None) or next(loose, None):
                return entry
        return None

    def guess(self, name: str) -> Entry | None:
        """The model that a short name or one of OpenAI's means. Raises if it could mean several."""
        wanted = spellings(name)[-1].casefold()
        candidates = [
            entry
            for entry in self.entries
            if wanted in map(short_name, map(str.casefold, entry.names))
        ] or [entry for entry in self.entries if entry.task == STOCK_NAMES.get(wanted)]
        if len(candidates) > 1:
            ids = [entry.id for entry in candidates]
            raise ServeError(ambiguous(name, ids), Fault.MODEL_NOT_FOUND, "model")
        return next(iter(candidates), None)

    def require(self, name: str) -> Entry:
        """The model that `find` or else `guess` gives. Raises `not_found` if neither does."""
        if (entry := self.find(name) or self.guess(name)) is None:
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
        ids = [entry.id for entry in self.entries]
        if near := _near_names(name[:200], ids):
            advice = f"did you mean {', '.join(near)}?"
        elif ids:
            advice = f"it has {', '.join(ids[:5])}" + (" and more" if ids[5:] else "")
        else:
            advice = "it is empty"
        message = "; ".join([f"no model {name[:200]!r} in the catalog", *self.warnings, advice])
        return ServeError(message, Fault.MODEL_NOT_FOUND, "model")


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


def default_folders() -> list[Path]:
    """The folders to serve when none is named: the Hugging Face cache, and LM Studio's."""
    pointer = Path.home() / ".lmstudio-home-pointer"
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache" / "lm-studio"]
    with contextlib.suppress(OSError, ValueError):
        homes.insert(0, Path(pointer.read_text().strip()))
    folders = [home / "models" for home in homes]
    with contextlib.suppress(OSError, ServeError, KeyError, TypeError):
        # LM Studio lets its user move the models.
        home = next(filter(Path.is_dir, homes), homes[0])
        folders.insert(0, Path(read_json(home / "settings.json")["downloadsFolder"]))
    return [hub_cache(), *[folder for folder in folders if os.access(folder, os.F_OK)][:1]]


def scan_served(settings: Settings) -> Catalog:
    """Scan the folders that `mlxserve serve` would offer."""
    return scan(settings.models_dir or _existing(default_folders()))


def scan_known(settings: Settings) -> Catalog:
    """Scan for every model that a command can name: those served, and those that were pulled."""
    defaults = [hub_cache()] if settings.models_dir else default_folders()
    return scan([*settings.models_dir, *_existing(defaults)])


def _existing(folders: list[Path]) -> list[Path]:
    """Drop the default folders that do not exist. An unreadable one stays, to be reported."""

    def exists(folder: Path) -> bool:
        try:
            folder.lstat()
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return True

    return list(filter(exists, folders))


def scan(roots: Iterable[str | Path]) -> Catalog:
    """Find the models in these folders.

    A second path to the same model becomes an alias, and a second model with the same name gets its
    root's name as a prefix.
    """
    # By inode, since links and a file system that ignores case give one folder many paths.
    entries: dict[tuple[int, int], Entry] = {}
    locations: dict[str, Location] = {}
    unservable: list[Location] = []
    unreadable: dict[Path, OSError] = {}
    for root in dict.fromkeys(Path(path).expanduser().absolute() for path in roots):
        for location in _locations_in(root, root, unreadable):
            name, folder = location.name, location.checkpoint
            if folder is None:
                unservable.append(location)
                continue
            try:
                status = folder.stat()
                entry = entries.get((status.st_dev, status.st_ino))
                if entry is None:
                    while name in locations:
                        name = f"{root.name}/{name}"
                    entries[status.st_dev, status.st_ino] = Entry.at(name, folder)
                elif name not in locations:
                    entry.aliases.append(name)
                locations.setdefault(name, replace(location, name=name))
            except OSError:
                continue  # It was removed during the scan.
    return Catalog(
        sorted(entries.values(), key=lambda entry: entry.id.casefold()),
        [unreadable_because(folder, error) for folder, error in unreadable.items()],
        [*locations.values(), *unservable],
        unreadable,
    )


def unreadable_because(folder: Path, error: OSError) -> str:
    """The message for a folder that a scan could not read."""
    if isinstance(error, FileNotFoundError):
        return f"the folder {folder} does not exist"
    return f"the folder {folder} cannot be read ({error.strerror})"


def _locations_in(root: Path, folder: Path, unreadable: dict[Path, OSError]) -> Iterator[Location]:
    """Search a folder down to two levels below `root`, noting those that cannot be read."""
    parents = folder.relative_to(root).parts
    try:
        children = sorted(child for child in folder.iterdir() if not child.name.startswith("."))
        name = "/".join(parents) or folder.resolve().name
        if folder.name.startswith(HUB_PREFIX):
            name = folder.name.removeprefix(HUB_PREFIX).replace("--", "/")
            yield Location(name, root, folder, Repository(folder).current_snapshot())
        elif is_checkpoint(children):
            yield Location(name, root, folder, folder)
        else:
            if any(child.suffix == ".gguf" for child in children):
                yield Location(name, root, folder, None)
            if len(parents) < 2:
                # Real folders first, so that a link to a model becomes its alias and not its id.
                for child in sorted(filter(Path.is_dir, children), key=Path.is_symlink):
                    yield from _locations_in(root, child, unreadable)
    except OSError as error:
        unreadable[folder] = error
