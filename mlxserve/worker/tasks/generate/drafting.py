"""Opens and loads a model's drafter. One that is broken costs a warning, and not the model."""

import functools
import logging
from dataclasses import dataclass

from mlxserve.engine.runner import ModelRunner
from mlxserve.engine.spec_decode.draft_model import DraftModelProposer
from mlxserve.engine.spec_decode.drafter import Drafter
from mlxserve.engine.spec_decode.quantizing import quantize_drafter
from mlxserve.hub.catalog.drafter_choice import find_drafters
from mlxserve.hub.checkpoint import drafters
from mlxserve.hub.checkpoint.drafter_memory import added_bytes, drafter_cache_shape, load_bits
from mlxserve.hub.checkpoint.drafters import DrafterFiles, check_fit
from mlxserve.hub.checkpoint.footprint import CacheShape, footprint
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
    # What it is quantized to as it loads, if it is.
    bits: int | None
    # Set if it is a whole model.
    model: Checkpoint | None


def open_drafter(target: Checkpoint, settings: Settings, float32: bool) -> DrafterCheckpoint | None:
    """The drafter to serve a model with. One that was named and does not fit is refused."""
    named = bool(settings.draft_model and settings.speculation)
    if named and settings.hostfile:
        raise ServeError("--draft-model cannot be used with --hostfile", Fault.UNSUPPORTED, "model")
    try:
        candidates = find_drafters(target.folder, settings)
    except Exception as error:
        _warn(describe(error))
        return None
    for files in candidates:
        try:
            drafter = _open(files, target, settings, float32)
        except Exception as error:
            is_refusal = (
                isinstance(error, ServeError) and error.fault is not Fault.BROKEN_CHECKPOINT
            )
            if named and is_refusal:
                raise
            _warn(describe(error))
            continue
        together = footprint(target.weight_bytes(float32) + drafter.weight_bytes)
        if named or together <= settings.memory_bytes:
            return drafter
        _warn(f"it and the {files.name} do not fit in --memory-limit")
    return None


def _open(
    files: DrafterFiles, target: Checkpoint, settings: Settings, float32: bool
) -> DrafterCheckpoint:
    model = None
    if files.kind == drafters.DRAFT_MODEL:
        model = _open_model(files, target, settings)
    else:
        check_fit(files, target.config)
    return DrafterCheckpoint(
        files=files,
        weight_bytes=added_bytes(files, target.config, float32),
        cache_shape=drafter_cache_shape(files),
        bits=load_bits(files, target.config, float32),
        model=model,
    )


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
        quantize = functools.partial(quantize_drafter, bits=drafter.bits)
        model = text.TextModel(drafter.model, float32, settings.trust_remote_code, quantize)
        return DraftModelProposer(ModelRunner(model, settings.kv_bits), runner.traits.vocabulary)
    # mlx-vlm takes seconds to import, which a model with no such drafter is spared.
    from mlxserve.engine.spec_decode.loading import load_drafter

    return load_drafter(drafter.files, runner.model, runner.traits, float32, drafter.bits)


def _warn(cause: str) -> None:
    log.warning("The model runs without its drafter: %s", cause)


def _open_model(files: DrafterFiles, target: Checkpoint, settings: Settings) -> Checkpoint:
    trusted = settings.trust_remote_code
    model = inspect(files.folder, trusted)
    if not text.has_family(model):
        problem = "is no text model that mlx-lm has"
    elif _probe(model, trusted) != _probe(target, trusted):
        problem = "has another vocabulary than this model, so its drafts would all be wrong"
    else:
        return model
    raise ServeError(f"--draft-model {files.folder} {problem}", Fault.UNSUPPORTED, "model")


def _probe(model: Checkpoint, trusted: bool) -> list[int]:
    return Tokenizer(model.folder, trusted).encode(_VOCABULARY_PROBE)
