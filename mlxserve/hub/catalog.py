"""Finds models on disk and gives them names. It reads folders only, and never loads anything."""

import contextlib
import difflib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlxserve.core.errors import Fault, ServeError
from mlxserve.hub.detect import speech_family
from mlxserve.hub.entry import Entry
from mlxserve.hub.files import VOCABULARIES, WEIGHT_PATTERNS, find_weights, read_json, weight_files

HUB_PREFIX = "models--"
# A folder in a hub repository, with a file for each revision that a pull has completed.
RECEIPTS = ".mlxserve-pulled"


@dataclass(frozen=True)
class Place:
    """Where a name was found. No link in these paths is resolved."""

    name: str
    root: Path
    # In a hub cache, the whole repository.
    folder: Path
    # None if it holds nothing that can be served, such as GGUF or a part of a download.
    checkpoint: Path | None

    @property
    def in_hub(self) -> bool:
        return self.folder.name.startswith(HUB_PREFIX)


@dataclass(frozen=True)
class Catalog:
    entries: list[Entry]
    # Why a folder gave no models.
    warnings: list[str] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    unreadable: dict[Path, OSError] = field(default_factory=dict)

    def find(self, name: str) -> Entry | None:
        exact = (entry for entry in self.entries if name in entry.names)
        folded = name.casefold()
        loose = (entry for entry in self.entries if folded in map(str.casefold, entry.names))
        return next(exact, None) or next(loose, None)

    def not_found(self, name: str) -> ServeError:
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
    def closeness(candidate: str) -> float:
        wanted, whole = name.casefold(), candidate.casefold()
        if wanted in whole:
            return 1.0
        forms = (whole, whole.rpartition("/")[2])
        return max(difflib.SequenceMatcher(None, wanted, form).ratio() for form in forms)

    return [each for each in sorted(ids, key=closeness, reverse=True)[:3] if closeness(each) >= 0.6]


def hub_cache() -> Path:
    """Where huggingface_hub keeps its downloads. Asking it would cost a slow import."""
    if folder := os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE"):
        return Path(folder).expanduser()
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("HF_HOME") or f"{caches}/huggingface").expanduser() / "hub"


def default_folders() -> list[Path]:
    """What is served when no folder is named."""
    pointer = Path.home() / ".lmstudio-home-pointer"
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache" / "lm-studio"]
    with contextlib.suppress(OSError, ValueError):
        homes.insert(0, Path(pointer.read_text().strip()))
    folders = [home / "models" for home in homes]
    with contextlib.suppress(OSError, ServeError, KeyError, TypeError):
        # LM Studio lets its user move the models.
        home = next(filter(Path.is_dir, homes), homes[0])
        folders.insert(0, Path(read_json(home / "settings.json")["downloadsFolder"]))
    return [hub_cache(), *[each for each in folders if os.access(each, os.F_OK)][:1]]


def scan(roots: Iterable[str | Path]) -> Catalog:
    # By inode, since links and a file system that ignores case give one folder many paths.
    entries: dict[tuple[int, int], Entry] = {}
    places: dict[str, Place] = {}
    passed_over: list[Place] = []
    unreadable: dict[Path, OSError] = {}
    for root in dict.fromkeys(Path(each).expanduser().absolute() for each in roots):
        for place in _places_in(root, root, unreadable):
            name, folder = place.name, place.checkpoint
            if folder is None:
                passed_over.append(place)
                continue
            try:
                status = folder.stat()
                entry = entries.get((status.st_dev, status.st_ino))
                if entry is None:
                    while name in places:
                        name = f"{root.name}/{name}"
                    entries[status.st_dev, status.st_ino] = Entry.at(name, folder)
                elif name not in places:
                    entry.aliases.append(name)
                places.setdefault(name, replace(place, name=name))
            except OSError:
                continue  # It was removed during the scan.
    return Catalog(
        sorted(entries.values(), key=lambda entry: entry.id.casefold()),
        [unreadable_because(folder, error) for folder, error in unreadable.items()],
        [*places.values(), *passed_over],
        unreadable,
    )


def unreadable_because(folder: Path, error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return f"the folder {folder} does not exist"
    return f"the folder {folder} cannot be read ({error.strerror})"


def _places_in(root: Path, folder: Path, unreadable: dict[Path, OSError]) -> Iterator[Place]:
    parents = folder.relative_to(root).parts
    try:
        children = sorted(child for child in folder.iterdir() if not child.name.startswith("."))
        name = "/".join(parents) or folder.resolve().name
        if folder.name.startswith(HUB_PREFIX):
            name = folder.name.removeprefix(HUB_PREFIX).replace("--", "/")
            yield Place(name, root, folder, _current_snapshot(folder))
        elif _is_model(children):
            yield Place(name, root, folder, folder)
        else:
            if any(child.suffix == ".gguf" for child in children):
                yield Place(name, root, folder, None)
            if len(parents) < 2:
                # Real folders first, so that a link to a model becomes its alias and not its id.
                for child in sorted(filter(Path.is_dir, children), key=Path.is_symlink):
                    yield from _places_in(root, child, unreadable)
    except OSError as error:
        unreadable[folder] = error


def _is_model(children: list[Path]) -> bool:
    """Half a checkpoint counts, so that a request for it can name what is missing."""
    if any(child.match(pattern) for child in children for pattern in WEIGHT_PATTERNS):
        return True
    # A stray config.json must not hide the models beside it, and GGUF cannot be served.
    return any(child.name == "config.json" for child in children) and not any(
        child.suffix == ".gguf"
        or child.name == "adapter_config.json"
        or child.name.startswith(HUB_PREFIX)
        or (child.is_dir() and any(child.glob("**/model*.safetensors")))
        for child in children
    )


def _current_snapshot(repository: Path) -> Path | None:
    """Of the whole ones, that which `refs/main` names, or else the newest."""
    snapshots = filter(_is_whole, repository.glob("snapshots/*"))
    main = repository / "refs" / "main"
    revision = main.read_text(errors="replace").strip() if main.is_file() else None
    return max(
        snapshots, key=lambda each: (each.name == revision, each.stat().st_mtime), default=None
    )


def receipt(snapshot: Path) -> Path:
    return snapshot.parent.parent / RECEIPTS / snapshot.name


def _is_whole(snapshot: Path) -> bool:
    """Other programs download into the same cache, and leave no receipt: judge by the files."""
    if receipt(snapshot).exists():
        return bool(find_weights(snapshot))
    try:
        weight_files(snapshot)
        config = read_json(snapshot / "config.json")
    except ServeError:
        return False
    # Parakeet's vocabulary is in its config, and MLX's conversions of Whisper often have none.
    if speech_family(config) == "parakeet" or "n_audio_state" in config:
        return True
    described = any((snapshot / name).exists() for name in ("tokenizer_config.json", "tekken.json"))
    return described and any(any(snapshot.glob(pattern)) for pattern in VOCABULARIES)
