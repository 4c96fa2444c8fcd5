"""Tells the kinds of drafter apart by their files, and checks one against its model's shape."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mlxserve.hub.checkpoint import heads
from mlxserve.hub.checkpoint.files import read_header, read_json
from mlxserve.hub.checkpoint.fingerprint import trained_head_key
from mlxserve.hub.checkpoint.model_config import text_setting
from mlxserve.hub.checkpoint.weights import find_weights
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.declared import Settings

DRAFT_MODEL, MTP, GEMMA_ASSISTANT = "draft model", "MTP head", "Gemma assistant"
DFLASH, DFLASH2, DSPARK = "DFlash", "DFlash2", "DSpark"
EAGLE3, TRAINED = "EAGLE-3", "trained head"
# The kinds that run here. Others are known only so that they are not taken for chat models.
SUPPORTED = (DRAFT_MODEL, MTP, GEMMA_ASSISTANT, DFLASH, DFLASH2, DSPARK, EAGLE3, TRAINED)

# In the config of a head that `train-drafter` wrote: the key of what only mlxserve reads.
TRAINED_KEY = "mlxserve_drafter"
TRAINED_FORMAT = 1

# By mlx-vlm's name for the architecture.
_KINDS = {
    **dict.fromkeys(heads.FAMILIES, MTP),
    "gemma4_assistant": GEMMA_ASSISTANT,
    "gemma4_unified_assistant": GEMMA_ASSISTANT,
    "qwen3_dflash": DFLASH,
    "gemma4_dflash": DFLASH,
    "dflash2": DFLASH2,
    "dspark": DSPARK,
    "gemma4_dspark": DSPARK,
    "eagle3": EAGLE3,
}
# These drafters have the `model_type` of the model whose layers they use.
_FAMILY_OF_ARCHITECTURE = {
    "DFlash2DraftModel": "dflash2",
    "Gemma4DSparkModel": "gemma4_dspark",
    "Qwen3DSparkModel": "dspark",
}
_OTHER_ENDINGS = ("_mtp", "_assistant", "dflash", "dspark")


@dataclass(frozen=True)
class DrafterFiles:
    """A drafter on disk."""

    kind: str
    folder: Path
    # Whether it is a head among its target's own weights. Then `folder` is the target's.
    embedded: bool = False

    @property
    def name(self) -> str:
        """What listings call it."""
        if self.embedded or self.kind == TRAINED:
            return self.kind
        return f"{self.kind} {self.folder_name}"

    @property
    def folder_name(self) -> str:
        """Its folder as messages name it. Any client may read them, so it is no full path."""
        if self.folder.parent.name == "snapshots":
            # In a Hugging Face cache, a model's own folder is named by a hash.
            return self.folder.parents[1].name.split("--")[-1]
        return self.folder.name

    def tensors(self) -> dict[Path, dict[str, Any]]:
        """The header entries of its tensors, by file and by name."""
        if self.embedded:
            return heads.head_tensors(self.folder)
        return {file: read_header(file)[0] for file in find_weights(self.folder)}


def drafter_kind(folder: Path) -> str | None:
    """The kind of drafter that a folder holds, or None if it holds a model of its own."""
    try:
        config = read_json(folder / "config.json")
    except ServeError:
        return None
    family, architectures = _family(config), str(config.get("architectures"))
    if TRAINED_KEY in config:
        return TRAINED
    if family in _KINDS:
        return _KINDS[family]
    if "eagle" in architectures.lower() and "ForCausalLM" in architectures:
        return "EAGLE head outside the Speculators layout"
    return family if family.endswith(_OTHER_ENDINGS) else None


def _family(config: dict[str, Any]) -> str:
    """The name of the module that mlx-vlm would load a drafter with."""
    for architecture, family in _FAMILY_OF_ARCHITECTURE.items():
        if architecture in str(config.get("architectures")):
            return family
    if config.get("speculators_model_type") == "dspark":
        return "dspark"
    family = str(config.get("model_type") or config.get("speculators_model_type"))
    block = config.get("dflash_config")
    if not isinstance(block, dict):
        return family
    if block.get("projector_type") == "dspark" or (config | block).get("markov_rank"):
        return "dspark"
    return f"{family}_dflash"


def layers_read(config: dict[str, Any]) -> list[int]:
    """The target's layers whose outputs a drafter's config says that it reads."""
    stated = (config | (config.get("dflash_config") or {})).get("target_layer_ids")
    if stated:
        return list(stated)
    # The Speculators layout names the layers whose inputs are read.
    inputs = config.get("aux_hidden_state_layer_ids")
    inputs = inputs or config.get("eagle_aux_hidden_state_layer_ids") or []
    return [max(layer - 1, 0) for layer in inputs]


def trained_folder(target: Path, settings: Settings) -> Path:
    """Where the server looks for a head that was trained for this model."""
    return _trained_root(settings) / trained_head_key(target)


def trained_heads(settings: Settings) -> frozenset[str]:
    """The `trained_head_key` of each model that has a trained head."""
    return frozenset(file.parent.name for file in _trained_root(settings).glob("*/config.json"))


def _trained_root(settings: Settings) -> Path:
    return Path(settings.cache_dir).expanduser().absolute() / "drafters"


def why_unfit(kind: str, config: dict[str, Any], target: dict[str, Any]) -> str | None:
    """What keeps a drafter from a target, given their configs. The text follows its name."""
    if kind not in SUPPORTED:
        return f"is a kind of drafter that mlxserve does not run ({kind})"
    if kind == DRAFT_MODEL:
        return None
    expected, actual = _expected_shape(config), _shape(target)
    if _fits(expected, actual):
        return None
    return f"is for a model with {expected}; this one has {actual}"


class _Shape(NamedTuple):
    """The sizes in which a drafter and its model must agree. One that is unknown is None."""

    hidden_size: int | None
    vocab_size: int | None
    num_layers: int | None

    def __str__(self) -> str:
        phrases = "a hidden size of {}", "a vocabulary of {}", "{} layers"
        known = [phrase.format(size) for phrase, size in zip(phrases, self, strict=True) if size]
        return ", ".join(known)


def _shape(config: dict[str, Any]) -> _Shape:
    return _Shape(
        text_setting(config, "hidden_size", "n_embd", "hidden_dim", "d_model"),
        text_setting(config, "vocab_size"),
        text_setting(config, "num_hidden_layers", "n_layer", "num_layers"),
    )


def _expected_shape(config: dict[str, Any]) -> _Shape:
    """The model that a drafter expects. It must have at least the layers that the drafter reads."""
    own = _shape(config.get("transformer_layer_config") or config)
    hidden_size = config.get("backbone_hidden_size") or config.get("target_hidden_size")
    layers = layers_read(config)
    num_layers = max(layers) + 1 if layers else None
    return _Shape(hidden_size or own.hidden_size, own.vocab_size, num_layers)


def _fits(expected: _Shape, actual: _Shape) -> bool:
    if expected.hidden_size and actual.hidden_size and expected.hidden_size != actual.hidden_size:
        return False
    if expected.vocab_size and actual.vocab_size and expected.vocab_size != actual.vocab_size:
        return False
    if expected.num_layers and actual.num_layers:
        return expected.num_layers <= actual.num_layers
    return True
