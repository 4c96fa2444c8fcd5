"""Opens and loads a model's drafter. One that is broken costs a warning, and not the model."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from mlxserve.engine.runner import ModelRunner
from mlxserve.engine.spec_decode.draft_model import DraftModelProposer
from mlxserve.engine.spec_decode.drafter import Drafter
from mlxserve.hub.checkpoint import drafters
from mlxserve.hub.checkpoint.drafters import DrafterFiles, check_fit, find_drafter
from mlxserve.hub.checkpoint.files import read_json
from mlxserve.hub.checkpoint.footprint import CacheShape, cache_shape, footprint
from mlxserve.hub.checkpoint.weights import find_weights
from mlxserve.models import text
from mlxserve.models.checkpoint import Checkpoint, inspect
from mlxserve.models.tokenizer import Tokenizer
from mlxserve.protocol.errors import Fault, ServeError, describe
from mlxserve.settings.declared import Settings

log = logging.getLogger(__name__)

_VOCABULARY_PROBE = "The quick brown fox, 2048 times:\n    return naïve(日本)"


@dataclass(frozen=True)
class DrafterCheckpoint:
    """A drafter that fits its target, and the memory that it adds."""

    files: DrafterFiles
    weight_bytes: int
    cache_shape: CacheShape
    # Set if it is a whole model.
    model: Checkpoint | None = None


def open_drafter(target: Checkpoint, settings: Settings, float32: bool) -> DrafterCheckpoint | None:
    """The drafter to serve a model with. One that was named and does not fit is refused."""
    named = bool(settings.draft_model and settings.speculation)
    if named and settings.hostfile:
        raise ServeError("--draft-model cannot be used with --hostfile", Fault.UNSUPPORTED, "model")
    try:
        if (files := find_drafter(target.folder, settings)) is None:
            return None
        if files.kind == drafters.DRAFT_MODEL:
            return _open_model(files, target, settings, float32)
        check_fit(files, target.config)
        drafter = _open_head(files, float32)
    except Exception as error:
        if named and isinstance(error, ServeError) and error.fault is not Fault.BROKEN_CHECKPOINT:
            raise
        _warn(describe(error))
        return None
    together = footprint(target.weight_bytes(float32) + drafter.weight_bytes)
    if not named and together > settings.memory_bytes:
        _warn("the two do not fit in --memory-limit")
        return None
    return drafter


def attach_drafter(
    runner: ModelRunner, drafter: DrafterCheckpoint, settings: Settings, float32: bool
) -> None:
    """Load a drafter's weights, and have the runner use it."""
    if not runner.traits.draft_widths:
        if not settings.draft_model:
            return
        message = "--draft-model cannot be used: this model's cache cannot be rewound"
        raise ServeError(message, Fault.UNSUPPORTED, "model")
    try:
        runner.attach(_load(runner, drafter, settings, float32))
    except Exception as error:
        if isinstance(error, ServeError) and error.fault is Fault.UNSUPPORTED:
            raise
        log.debug("a drafter failed to load", exc_info=True)
        _warn(f"{drafter.files.folder}: {describe(error)}")


def _load(
    runner: ModelRunner, drafter: DrafterCheckpoint, settings: Settings, float32: bool
) -> Drafter:
    if drafter.model:
        model = text.TextModel(drafter.model, float32, settings.trust_remote_code)
        return DraftModelProposer(ModelRunner(model, settings.kv_bits), runner.traits.vocabulary)
    # mlx-vlm takes seconds to import, which a model with no such drafter is spared.
    from mlxserve.engine.spec_decode.loading import load_drafter

    return load_drafter(drafter.files, runner.model, runner.traits, float32)


def _warn(cause: str) -> None:
    log.warning("The model runs without its drafter: %s", cause)


def _open_model(
    files: DrafterFiles, target: Checkpoint, settings: Settings, float32: bool
) -> DrafterCheckpoint:
    trusted = settings.trust_remote_code
    model = inspect(files.folder, trusted)
    if not text.has_family(model):
        problem = "is no text model that mlx-lm has"
    elif _probe(model, trusted) != _probe(target, trusted):
        problem = "has another vocabulary than this model, so its drafts would all be wrong"
    else:
        shape = cache_shape(model.config)
        return DrafterCheckpoint(files, model.weight_bytes(float32), shape, model)
    raise ServeError(f"--draft-model {files.folder} {problem}", Fault.UNSUPPORTED, "model")


def _probe(model: Checkpoint, trusted: bool) -> list[int]:
    return Tokenizer(model.folder, trusted).encode(_VOCABULARY_PROBE)


def _open_head(files: DrafterFiles, float32: bool) -> DrafterCheckpoint:
    config = read_json(files.folder / "config.json")
    # A head in its target's own weight files has been counted with those.
    counted = find_weights(files.folder) if files.embedded else []
    tensors = (own.values() for file, own in files.tensors().items() if file not in counted)
    bits = (config.get("quantization") or {}).get("bits", 4)
    size = sum(_loaded_bytes(tensor, float32, bits) for own in tensors for tensor in own)
    layers = config.get("transformer_layer_config") or config.get("text_config") or config
    if trained := config.get(drafters.TRAINED_KEY):
        # Its candidates' rows of the output head are a copy.
        size += len(trained["candidates"]) * layers["hidden_size"] * (4 if float32 else 2)
    depth = {
        drafters.GEMMA_ASSISTANT: 0,
        drafters.DFLASH: layers.get("num_hidden_layers", 1),
        drafters.EAGLE3: layers.get("num_hidden_layers", 1),
    }.get(files.kind, layers.get("mtp_num_hidden_layers", 1))
    names = "hidden_size", "head_dim", "num_attention_heads", "num_key_value_heads"
    attention = {name: layers.get(name) for name in names} | {"num_hidden_layers": depth}
    return DrafterCheckpoint(files, size, cache_shape(attention))


def _loaded_bytes(tensor: dict[str, Any], float32: bool, bits: int) -> int:
    """The memory that a tensor takes, from its entry in a safetensors header."""
    start, end = tensor["data_offsets"]
    packed = 32 // bits if tensor["dtype"] == "U32" else 1
    return int(4 * packed * math.prod(tensor["shape"]) if float32 else end - start)
