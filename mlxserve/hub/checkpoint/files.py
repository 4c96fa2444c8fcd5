"""Finds and reads a checkpoint's files, without a model library."""

import json
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mlxserve.protocol.errors import Fault, ServeError

# In order of preference. MLX's conversions of Whisper use the second and third.
_WEIGHT_PATTERNS = (
    "model*.safetensors",
    "weights.safetensors",
    "weights.npz",
    "kokoro*.safetensors",
)
# The subfolder in which Qwen3-TTS keeps its codec, a checkpoint that loads with it.
CODEC = "speech_tokenizer"
# Some repositories hold their weights twice, the second time in float32.
FLOAT32_COPY = "model.fp32*"
VOCABULARIES = ("tokenizer.json", "*.model", "*.tiktoken", "tekken.json", "vocab.*")
# A longer safetensors header means that the file is not one.
_MAX_HEADER_BYTES = 100 * 2**20
_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<total>\d+)\.safetensors")


def broken(path: Path, cause: str) -> ServeError:
    """Make the error for a checkpoint's file that is missing or damaged."""
    return ServeError(f"{path}: {cause}", Fault.BROKEN_CHECKPOINT)


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    """Read a file that holds a JSON object. A missing file that is not required reads as empty."""
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise broken(path, f"cannot be read ({error.strerror})") from None
    except ValueError as error:
        raise broken(path, f"is not valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise broken(path, "does not hold a JSON object")
    return content


def read_header(file: Path) -> tuple[dict[str, Any], int]:
    """Read a safetensors file's table of tensors, and the offset at which their data starts.

    It is parsed by hand, since the safetensors library would import NumPy into the front.
    """
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        try:
            tensors = json.loads(stream.read(size)) if size < _MAX_HEADER_BYTES else None
        except ValueError:
            tensors = None
    if not isinstance(tensors, dict):
        raise broken(file, "is truncated or damaged")
    tensors.pop("__metadata__", None)
    return tensors, 8 + size


def matching(names: Iterable[str], *patterns: str) -> list[str]:
    """The names that match any of the glob patterns."""
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def select_weights(names: Iterable[str]) -> list[str]:
    """Pick the weights from a checkpoint's file names: as the loaders do, only the first kind."""
    top = [name for name in names if "/" not in name and not fnmatchcase(name, FLOAT32_COPY)]
    return sorted(next(filter(None, (matching(top, pattern) for pattern in _WEIGHT_PATTERNS)), []))


def find_weights(folder: Path) -> list[Path]:
    """The weight files that are in a folder, whether or not the set is complete."""
    try:
        return [folder / name for name in select_weights(os.listdir(folder))]  # noqa: PTH208
    except OSError:
        return []


def weight_files(folder: Path) -> list[Path]:
    """The weight files that the loader will read. Raises an error that names a missing one."""
    # A link to a blob that is gone counts as missing.
    present = [file.name for file in find_weights(folder) if file.exists()]
    return [folder / name for name in complete_weights(folder, present)] + find_weights(
        folder / CODEC
    )


def complete_weights(folder: Path, names: Iterable[str]) -> list[str]:
    """Pick the weights from a checkpoint's file names, and raise if one is missing.

    The shards' own names say how many there are. The index is ignored, since popular repositories
    ship one that names files which never existed, beside complete weights.
    """
    weights = select_weights(names)
    if not weights:
        raise broken(folder / "model.safetensors", "is missing, and there are no shards of it")
    if "model.safetensors" not in weights:
        for shard in filter(None, map(_SHARD.fullmatch, weights)):
            if missing := [name for name in _sibling_shards(shard, weights) if name not in weights]:
                raise broken(folder / missing[0], "is missing: download the model again")
    return weights


def _sibling_shards(shard: re.Match[str], present: list[str]) -> list[str]:
    """Every file of the set that this shard belongs to."""

    def numbered(number: int) -> str:
        digits = str(number).zfill(len(shard["number"]))
        return f"{shard['stem']}-{digits}-of-{shard['total']}.safetensors"

    # Some publishers count from zero, and then disagree on whether the total is the last number.
    total = int(shard["total"])
    return [numbered(i) for i in range(1, total if numbered(0) in present else total + 1)]


def has_vocabulary(folder: Path) -> bool:
    """Whether the folder holds a tokenizer's vocabulary, in any format."""
    return any(any(folder.glob(pattern)) for pattern in VOCABULARIES)
