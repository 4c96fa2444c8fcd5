"""Finds a model's drafter for speculative decoding, and tells the kinds apart by their files."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxserve.hub.checkpoint.files import read_header, read_json
from mlxserve.hub.checkpoint.model_config import text_setting
from mlxserve.hub.checkpoint.weights import MTP_FILE, find_weights, named_like_weights
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.settings.declared import Settings

DRAFT_MODEL, MTP, GEMMA_ASSISTANT = "draft model", "MTP head", "Gemma assistant"
DFLASH, EAGLE3, TRAINED = "DFlash", "EAGLE-3", "trained head"
# The kinds that run here. Others are known only so that they are not taken for chat models.
SUPPORTED = (DRAFT_MODEL, MTP, GEMMA_ASSISTANT, DFLASH, EAGLE3, TRAINED)

# In the config of a head that `train-drafter` wrote: the key of what only mlxserve reads.
TRAINED_KEY = "mlxserve_drafter"
TRAINED_FORMAT = 1

_KINDS = {
    "qwen3_5_mtp": MTP,
    "gemma4_assistant": GEMMA_ASSISTANT,
    "gemma4_unified_assistant": GEMMA_ASSISTANT,
    "eagle3": EAGLE3,
}
_OTHER_ENDINGS = ("_mtp", "_assistant", "dflash", "dflash2", "dspark")
_MTP_FAMILIES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
_MTP_PREFIXES = ("mtp.", "language_model.mtp.")
_SAMPLE_BYTES = 2**16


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
        # In a Hugging Face cache a model's own folder is named by a hash.
        cached = self.folder.parent.name == "snapshots"
        folder = self.folder.parents[1].name.split("--")[-1] if cached else self.folder.name
        return f"{self.kind} {folder}"

    @property
    def added_bytes(self) -> int:
        """The size of its weights, unless they are in its target's own files."""
        files = self.folder.glob(MTP_FILE) if self.embedded else find_weights(self.folder)
        return sum(file.stat().st_size for file in files)

    def tensors(self) -> dict[Path, dict[str, Any]]:
        """The header entries of its tensors, by file and by name."""
        if self.embedded:
            return _mtp_tensors(self.folder)
        return {file: read_header(file)[0] for file in find_weights(self.folder)}


def drafter_kind(folder: Path) -> str | None:
    """The kind of drafter that a folder holds, or None if it holds a model of its own."""
    try:
        config = read_json(folder / "config.json")
    except ServeError:
        return None
    family = str(config.get("model_type") or config.get("speculators_model_type"))
    architectures = str(config.get("architectures"))
    if TRAINED_KEY in config:
        return TRAINED
    if isinstance(block := config.get("dflash_config"), dict):
        variant = any(name in f"{architectures}{block}".lower() for name in ("dspark", "dflash2"))
        return "DFlash variant" if variant else DFLASH
    if family in _KINDS:
        return _KINDS[family]
    if "eagle" in architectures.lower() and "ForCausalLM" in architectures:
        return "EAGLE head outside the Speculators layout"
    return family if family.endswith(_OTHER_ENDINGS) else None


def find_drafter(target: Path, settings: Settings) -> DrafterFiles | None:
    """The drafter that a model is served with: the one named, its own, or one trained for it."""
    if not settings.speculation or settings.draft_model == "":
        return None
    if settings.draft_model:
        folder = Path(settings.draft_model)
        return DrafterFiles(drafter_kind(folder) or DRAFT_MODEL, folder)
    if settings.hostfile:
        return None
    if has_mtp_head(target):
        return DrafterFiles(MTP, target, embedded=True)
    if (heads := trained_heads(settings)) and fingerprint(target) in heads:
        return DrafterFiles(TRAINED, trained_folder(target, settings))
    return None


def has_mtp_head(folder: Path) -> bool:
    """Whether a checkpoint holds a head. Configs claim heads that conversions have removed."""
    family = read_json(folder / "config.json").get("model_type")
    return family in _MTP_FAMILIES and ((folder / MTP_FILE).exists() or bool(_mtp_tensors(folder)))


def trained_folder(target: Path, settings: Settings) -> Path:
    """Where the server looks for a head that was trained for this model."""
    return _trained_root(settings) / fingerprint(target)


def trained_heads(settings: Settings) -> frozenset[str]:
    """The fingerprints of the models that have a trained head."""
    return frozenset(file.parent.name for file in _trained_root(settings).glob("*/config.json"))


def _trained_root(settings: Settings) -> Path:
    return Path(settings.cache_dir).expanduser().absolute() / "drafters"


def fingerprint(target: Path) -> str:
    """Stands for a checkpoint's weights, wherever it is moved to. Only samples are read."""
    digest = hashlib.sha256()
    # By name and not by the index, so that a model keeps its head if a vision tower is added.
    names = named_like_weights(file.name for file in target.glob("*") if file.exists())
    for file in [target / name for name in names] or find_weights(target):
        with file.open("rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            for eighth in range(8):
                digest.update(os.pread(stream.fileno(), _SAMPLE_BYTES, size * eighth // 8))
    return digest.hexdigest()[:16]


def check_fit(drafter: DrafterFiles, target: dict[str, Any]) -> None:
    """Refuse a trained drafter that cannot run here, or on a target with this config."""
    config = read_json(drafter.folder / "config.json")
    if drafter.kind not in SUPPORTED:
        problem = f"is a kind of drafter that mlxserve does not run ({drafter.kind})"
    elif (own := _target_shape(drafter.kind, config)) is None:
        return
    elif not _fits(own, _shape(target)):
        problem = f"is for a model with {_describe(own)}; this one has {_describe(_shape(target))}"
    else:
        return
    raise ServeError(f"--draft-model {drafter.folder} {problem}", Fault.UNSUPPORTED, "model")


_Shape = tuple[int | None, int | None, int | None]


def _shape(config: dict[str, Any]) -> _Shape:
    """A model's hidden size, vocabulary and layers."""
    return (
        text_setting(config, "hidden_size", "n_embd", "hidden_dim", "d_model"),
        text_setting(config, "vocab_size"),
        text_setting(config, "num_hidden_layers", "n_layer", "num_layers"),
    )


def _target_shape(kind: str, config: dict[str, Any]) -> _Shape | None:
    """The shape that a drafter expects. Its layers are the fewest that hold those it reads."""
    if kind == DRAFT_MODEL:
        return None
    hidden, vocabulary, _ = _shape(config.get("transformer_layer_config") or config)
    hidden = config.get("backbone_hidden_size") or config.get("target_hidden_size") or hidden
    read = (config.get("dflash_config") or {}).get("target_layer_ids")
    layers = max(read) + 1 if read else max(config.get("eagle_aux_hidden_state_layer_ids") or [0])
    return hidden, vocabulary, layers or None


def _fits(expected: _Shape, actual: _Shape) -> bool:
    pairs = zip(expected[:2], actual[:2], strict=True)
    deep_enough = not (expected[2] and actual[2]) or expected[2] <= actual[2]
    return deep_enough and all(ours == theirs for ours, theirs in pairs if ours and theirs)


def _describe(shape: _Shape) -> str:
    words = "a hidden size of {}", "a vocabulary of {}", "{} layers"
    return ", ".join(text.format(size) for text, size in zip(words, shape, strict=True) if size)


def _mtp_tensors(folder: Path) -> dict[Path, dict[str, Any]]:
    if (file := folder / MTP_FILE).exists():
        return {file: read_header(file)[0]}
    found = {}
    for file in find_weights(folder):
        tensors = read_header(file)[0]
        if own := {name: tensors[name] for name in tensors if name.startswith(_MTP_PREFIXES)}:
            found[file] = own
    return found
