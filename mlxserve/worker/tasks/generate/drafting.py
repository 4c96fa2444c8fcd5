"""Opens and loads a model's drafter. One that is broken costs a warning, and not the model."""

import functools
import logging
from pathlib import Path

from mlxserve.engine.runner import ModelRunner
from mlxserve.engine.spec_decode.draft_model import DraftModelProposer
from mlxserve.engine.spec_decode.drafter import Drafter
from mlxserve.engine.spec_decode.quantizing import quantize_drafter
from mlxserve.hub.catalog.pairing import PairedDrafter, candidate_drafters, choose_drafter
from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.drafter_memory import load_bits
from mlxserve.hub.checkpoint.drafters import DRAFT_MODEL, DrafterFiles
from mlxserve.hub.checkpoint.memory import MemoryEstimate
from mlxserve.models import text
from mlxserve.models.checkpoint import inspect
from mlxserve.models.tokenizer import Tokenizer
from mlxserve.protocol.errors import Fault, ServeError, describe
from mlxserve.settings.declared import Settings

log = logging.getLogger(__name__)

_VOCABULARY_PROBE = "The quick brown fox, 2048 times:\n    return naïve(日本)"


def open_drafter(
    target: Checkpoint, memory: MemoryEstimate, settings: Settings
) -> PairedDrafter | None:
    """The drafter to serve a model with. One that was named and does not suit it is refused."""
    if settings.draft_model and settings.speculation and settings.hostfile:
        raise ServeError("--draft-model cannot be used with --hostfile", Fault.UNSUPPORTED, "model")
    candidates = candidate_drafters(target, settings, memory.float32, _warn)
    drafter = choose_drafter(candidates, memory, settings, _warn)
    if drafter is None:
        return None
    refusal = drafter.refusal
    if not refusal and drafter.files.kind == DRAFT_MODEL:
        try:
            refusal = _why_other_vocabulary(drafter.files.folder, target.folder, settings)
        except Exception as error:
            _warn(describe(error))
            return None
    if refusal:
        raise ServeError(refusal, Fault.UNSUPPORTED, "model")
    return drafter


def _why_other_vocabulary(draft_model: Path, target: Path, settings: Settings) -> str | None:
    """The one check of a pair that a listing cannot make, since it needs their tokenizers."""
    draft_tokens, target_tokens = (
        Tokenizer(folder, settings.trust_remote_code).encode(_VOCABULARY_PROBE)
        for folder in (draft_model, target)
    )
    if draft_tokens == target_tokens:
        return None
    return (
        f"--draft-model {draft_model} has another vocabulary than this model, so its drafts "
        "would all be wrong"
    )


def attach_drafter(
    runner: ModelRunner,
    drafter: PairedDrafter,
    target: Checkpoint,
    settings: Settings,
    float32: bool,
) -> None:
    """Load a drafter's weights, and have the runner use it."""
    if not runner.traits.draft_widths:
        if not settings.draft_model:
            return
        message = "--draft-model cannot be used: this model's cache cannot be rewound"
        raise ServeError(message, Fault.UNSUPPORTED, "model")
    try:
        bits = load_bits(drafter.files, target.config, float32)
        runner.attach(_load(runner, drafter.files, settings, float32, bits))
    except Exception as error:
        if isinstance(error, ServeError) and error.fault is Fault.UNSUPPORTED:
            raise
        log.debug("a drafter failed to load", exc_info=True)
        _warn(f"{drafter.files.folder}: {describe(error)}")


def _load(
    runner: ModelRunner, files: DrafterFiles, settings: Settings, float32: bool, bits: int | None
) -> Drafter:
    if files.kind == DRAFT_MODEL:
        trusted = settings.trust_remote_code
        quantize = functools.partial(quantize_drafter, bits=bits)
        model = text.TextModel(inspect(files.folder, trusted), float32, trusted, quantize)
        return DraftModelProposer(ModelRunner(model, settings.kv_bits), runner.traits.vocabulary)
    # mlx-vlm takes seconds to import, which a model with no such drafter is spared.
    from mlxserve.engine.spec_decode.loading import load_drafter

    return load_drafter(files, runner.model, runner.traits, float32, bits)


def _warn(cause: str) -> None:
    log.warning("The model runs without its drafter: %s", cause)
