"""The models on disk, as the commands that manage them see them."""

import os
import shlex
from pathlib import Path
from typing import Any

from mlxserve.core.capabilities import modalities
from mlxserve.core.settings import Settings
from mlxserve.hub.catalog import Catalog, Place, default_folders, hub_cache, scan
from mlxserve.hub.entry import Entry
from mlxserve.hub.files import find_weights

# A file in a hub repository, from the start of a pull to its end.
PULLING = ".mlxserve-pulling"
FIRST_MODEL = "mlx-community/Qwen3-4B-4bit"
USE_MLX = "use an MLX or safetensors copy, such as those at https://huggingface.co/mlx-community"


def served(settings: Settings) -> Catalog:
    """What `mlxserve serve` would offer."""
    return scan(settings.models_dir or _existing(default_folders()))


def known(settings: Settings) -> Catalog:
    """What a command can name: that, and whatever has been pulled."""
    return scan([*settings.models_dir, *_existing(_others(settings))])


def _others(settings: Settings) -> list[Path]:
    return [hub_cache()] if settings.models_dir else default_folders()


def _existing(folders: list[Path]) -> list[Path]:
    """Nobody named these, so their absence is no fault. One that cannot be read still is."""

    def exists(folder: Path) -> bool:
        try:
            folder.lstat()
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return True

    return list(filter(exists, folders))


def places_named(catalog: Catalog, name: str) -> list[Place]:
    loose = [each for each in catalog.places if each.name.casefold() == name.casefold()]
    return [each for each in loose if each.name == name] or loose


def is_unfinished(place: Place) -> bool:
    """Whether a download into it was begun and not ended, by us or by another program."""
    if not place.in_hub:
        return False
    if os.access(place.folder / PULLING, os.F_OK):
        return True
    weights = any(map(find_weights, place.folder.glob("snapshots/*")))
    return not place.checkpoint and (weights or any(place.folder.glob("blobs/*.incomplete")))


def is_gguf(place: Place) -> bool:
    pattern = "snapshots/**/*.gguf" if place.in_hub else "*.gguf"
    return not place.checkpoint and any(place.folder.glob(pattern))


def gguf_refusal(name: str) -> str:
    return f"{name} is GGUF, which mlxserve does not read: {USE_MLX}"


def command(*words: str) -> str:
    """A command to suggest, which can be pasted as it stands."""
    return f"`{shlex.join(['mlxserve', *words])}`"


def facts(entry: Entry) -> dict[str, Any]:
    """Those that GET /models has too have the same names there."""
    return {
        "id": entry.id,
        "aliases": entry.aliases,
        "path": str(entry.path),
        "task": entry.task,
        "family": entry.family or None,
        "size_bytes": entry.stored_bytes,
        "precision": entry.precision,
        "input_modalities": modalities(entry.task, entry.unsupported_inputs),
        "context_length": entry.context_length,
        "created": entry.created,
    }
