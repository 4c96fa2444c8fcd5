"""Finds the multi-token prediction (MTP) head that a checkpoint carries, in any published layout.

A head is in a file of its own, or among the model's weights.
"""

import re
from pathlib import Path
from typing import Any

from mlxserve.hub.checkpoint.files import read_header, read_json
from mlxserve.hub.checkpoint.model_config import text_setting
from mlxserve.hub.checkpoint.weights import INDEX, Listing

# The families of heads that run here, by the `model_type` of such a head in a folder of its own.
QWEN, GLM, NEMOTRON = "qwen3_5_mtp", "glm4_moe_lite_mtp", "nemotron_h_mtp"
FAMILIES = (QWEN, GLM, NEMOTRON)

_FAMILY_OF_TARGET = {
    "qwen3_5": QWEN,
    "qwen3_5_text": QWEN,
    "qwen3_5_moe": QWEN,
    "qwen3_5_moe_text": QWEN,
    "glm4_moe_lite": GLM,
    "nemotron_h": NEMOTRON,
}
_PREFIXES = ("mtp.", "language_model.mtp.")
_TARGETS_OWN = re.compile(r"(^|\.)(embed_tokens|lm_head|shared_head\.head)\.")


def family(config: dict[str, Any]) -> str | None:
    """The family of head that goes with a model's config or a head's own, if it runs here."""
    model_type = str(config.get("model_type"))
    if model_type in FAMILIES:
        return model_type
    return _FAMILY_OF_TARGET.get(model_type)


def has_mtp_head(folder: Path) -> bool:
    """Whether a checkpoint holds a head. Configs claim heads that conversions have removed."""
    if family(read_json(folder / "config.json")) is None:
        return False
    return Listing.of_folder(folder).head is not None or bool(head_tensors(folder))


def lists_mtp_head(folder: Path, names: list[str]) -> bool:
    """Whether a checkpoint's file names or its index show a head. `folder` needs no weights."""
    config = read_json(folder / "config.json")
    if family(config) is None:
        return False
    if Listing.of_names(names, folder).head is not None:
        return True
    # Many conversions keep the index of the original, which names other shards.
    tensors = read_json(folder / INDEX, required=False).get("weight_map")
    if not isinstance(tensors, dict):
        return False
    prefixes = _prefixes(config)
    return any(tensor.startswith(prefixes) and file in names for tensor, file in tensors.items())


def head_tensors(folder: Path) -> dict[Path, dict[str, Any]]:
    """The header entries of the tensors of a checkpoint's head, by file and by name."""
    prefixes = _prefixes(read_json(folder / "config.json"))
    listing = Listing.of_folder(folder)
    weights = listing.weights()
    files = [listing.head] if listing.head else weights
    found = {}
    for file in files:
        tensors = read_header(folder / file)[0]
        prefixed = {name: tensors[name] for name in tensors if name.startswith(prefixes)}
        if prefixed:
            found[folder / file] = prefixed
        elif file not in weights:
            # In a file of its own, a head needs no prefix.
            found[folder / file] = tensors
    return found


def bare_name(name: str, config: dict[str, Any]) -> str:
    """A tensor's name within its head."""
    for prefix in _prefixes(config):
        name = name.removeprefix(prefix)
    return name


def is_targets_own(name: str) -> bool:
    """Whether a head's tensor is a copy of its target's embeddings or output head, and not read."""
    return bool(_TARGETS_OWN.search(name))


def _prefixes(config: dict[str, Any]) -> tuple[str, ...]:
    if family(config) == GLM:
        # GLM publishes its head as one more layer.
        return (*_PREFIXES, f"model.layers.{text_setting(config, 'num_hidden_layers')}.")
    return _PREFIXES
