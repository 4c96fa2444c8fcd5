"""The one rule for which of a checkpoint's files are its weights.

The verdict, a pull and every loader follow it. The libraries each have a rule of their own, so a
loader is shown only the files that this one picks.
"""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxserve.hub.checkpoint.files import broken, matching, read_header, read_json
from mlxserve.protocol.errors import ServeError

INDEX = "model.safetensors.index.json"
# The files whose content the rule reads.
DECIDING_FILES = ("config.json", INDEX)
# The only names that every library's loader looks for.
USUAL_NAMES = "model*.safetensors"
# The subfolder in which Qwen3-TTS keeps its codec, a checkpoint that loads with it.
CODEC = "speech_tokenizer"
# A drafter's head. It is never part of the model's own weights, even if the index names it.
MTP_FILE = "mtp.safetensors"
# Some repositories hold their weights twice, the second time in float32.
FLOAT32_COPY = "model.fp32*"

# In order of preference. MLX's conversions of Whisper use the second and third.
_PATTERNS = (USUAL_NAMES, "weights.safetensors", "weights.npz", "kokoro*.safetensors")
# Mistral publishes its weights under two sets of tensor names. mlx-audio maps only this one.
_MISTRAL_FILE = "consolidated.safetensors"
# OptiQ's conversions keep the vision tower here, and do not always list it in their index.
_TOWER_FILE = "optiq/optiq_vision.safetensors"
# Where conversions put a drafter's head if their config does not say, in order of preference.
_HEAD_FILES = (
    MTP_FILE,
    "model-mtp.safetensors",
    "mtp/weights.safetensors",
    "optiq/mtp.safetensors",
)
_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<total>\d+)\.safetensors")
# What an index or a config may name. It is foreign text, and must not lead out of the checkpoint.
_PLAIN_PATH = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*\.safetensors")


@dataclass(frozen=True)
class Listing:
    """A checkpoint's file names and its index, on disk or on the Hub."""

    # Paths within the checkpoint.
    names: frozenset[str]
    # The files that its index names, whether or not they exist.
    indexed: frozenset[str] = frozenset()
    family: str = ""
    # The file that holds its MTP head, if the head has a file of its own.
    head: str | None = None

    @classmethod
    def of_names(cls, names: Iterable[str], folder: Path) -> "Listing":
        """The listing of these files. `folder` needs to hold only the DECIDING_FILES."""
        present, config = frozenset(names), _config(folder)
        head = next((name for name in _head_files(config) if name in present), None)
        return cls(present, _indexed_files(folder), str(config.get("model_type", "")), head)

    @classmethod
    def of_folder(cls, folder: Path) -> "Listing":
        """The listing of a folder. A link to a blob that is gone counts as missing."""
        try:
            names = {*os.listdir(folder), *_indexed_files(folder), _TOWER_FILE}  # noqa: PTH208
            names.update(_head_files(_config(folder)))
            candidates = matching(names, "*.safetensors", "*.npz")
            return cls.of_names([name for name in candidates if (folder / name).exists()], folder)
        except OSError:
            return cls(frozenset())

    @property
    def index_decides(self) -> bool:
        """Whether every file that its index names exists, which is often not so on the Hub."""
        indexed = self.indexed - {MTP_FILE}
        return bool(indexed) and indexed <= self.names

    def weights(self) -> list[str]:
        """The weight files, whether or not the set is complete."""
        if self.family == "voxtral_realtime" and _MISTRAL_FILE in self.names:
            return [_MISTRAL_FILE]
        if self.index_decides:
            chosen = set(self.indexed - {MTP_FILE})
        else:
            chosen = set(named_like_weights(self.names))
        if chosen and _TOWER_FILE in self.names:
            chosen.add(_TOWER_FILE)
        return sorted(chosen)

    def tensor_files(self) -> list[str]:
        """The weight files, and its head's."""
        weights = self.weights()
        if self.head is None or self.head in weights:
            return weights
        return [*weights, self.head]

    def complete_weights(self, folder: Path) -> list[str]:
        """The weight files. Raises if one is missing, or if there are two sets to choose from."""
        weights = self.weights()
        if not weights:
            raise broken(folder / "model.safetensors", "is missing, and there are no shards of it")
        if self.index_decides:
            return weights
        shards = [shard for shard in map(_SHARD.fullmatch, weights) if shard]
        for shard in shards:
            for name in _sibling_shards(shard, weights):
                if name not in weights:
                    raise broken(folder / name, "is missing: download the model again")
        for first, second in itertools.combinations(shards, 2):
            if first["stem"] == second["stem"] and first["total"] != second["total"]:
                raise _two_sets(folder, first.string, second.string)
        for shard in shards:
            if f"{shard['stem']}.safetensors" in weights:
                raise _two_sets(folder, f"{shard['stem']}.safetensors", shard.string)
        return weights


def named_like_weights(names: Iterable[str]) -> list[str]:
    """The weights, going by names alone: the files that match the first pattern that any does."""
    top = [name for name in names if "/" not in name and not matching([name], FLOAT32_COPY)]
    for pattern in _PATTERNS:
        found = matching(top, pattern)
        if found:
            return sorted(found)
    return []


def find_weights(folder: Path) -> list[Path]:
    """The weight files that are in a folder, whether or not the set is complete."""
    return [folder / name for name in Listing.of_folder(folder).weights()]


def weight_files(folder: Path) -> list[Path]:
    """The weight files that the loader will read. Raises an error that names a missing one."""
    names = Listing.of_folder(folder).complete_weights(folder)
    return [folder / name for name in names] + find_weights(folder / CODEC)


def require_distinct_tensors(folder: Path) -> None:
    """Refuse a copy of the weights beside them, such as `model_old`, that no index rules out."""
    listing = Listing.of_folder(folder)
    if listing.index_decides:
        return
    file_of_tensor: dict[str, str] = {}
    for name in matching(listing.weights(), "*.safetensors"):
        for tensor in read_header(folder / name)[0]:
            first = file_of_tensor.setdefault(tensor, name)
            # Shards of one set may each hold a tied tensor.
            if first != name and not (_SHARD.fullmatch(first) and _SHARD.fullmatch(name)):
                raise _two_sets(folder, first, name)


def _two_sets(folder: Path, first: str, second: str) -> ServeError:
    return broken(
        folder / first,
        f"and {second} belong to two sets of weights, and no index says which counts: "
        "move one set out of the folder",
    )


def _sibling_shards(shard: re.Match[str], present: list[str]) -> list[str]:
    """Every file of the set that this shard belongs to."""

    def numbered(number: int) -> str:
        digits = str(number).zfill(len(shard["number"]))
        return f"{shard['stem']}-{digits}-of-{shard['total']}.safetensors"

    # Some publishers count from zero, and then disagree on whether the total is the last number.
    total = int(shard["total"])
    last = total - 1 if numbered(0) in present else total
    return [numbered(number) for number in range(1, last + 1)]


def _config(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(ServeError):
        return read_json(folder / "config.json")
    return {}


def _head_files(config: dict[str, Any]) -> list[str]:
    """The files that may hold a checkpoint's head, with any that its config names first."""
    tables = (config, config.get("mlx_lm_extra_tensors"))
    named = [str(table.get("mtp_file")) for table in tables if isinstance(table, dict)]
    return [*filter(_PLAIN_PATH.fullmatch, named), *_HEAD_FILES]


def _indexed_files(folder: Path) -> frozenset[str]:
    """The files that a folder's index names. One that cannot be used names none."""
    try:
        status = (folder / INDEX).stat()
        return _read_index(folder / INDEX, status.st_ino, status.st_ctime_ns)
    except (OSError, ServeError):
        return frozenset()


@functools.lru_cache(maxsize=4096)
def _read_index(file: Path, inode: int, changed: int) -> frozenset[str]:
    """An index can take megabytes. The last two arguments are only part of the cache key."""
    weight_map = read_json(file).get("weight_map")
    if not isinstance(weight_map, dict):
        return frozenset()
    names = frozenset(map(str, weight_map.values()))
    return names if all(map(_PLAIN_PATH.fullmatch, names)) else frozenset()
