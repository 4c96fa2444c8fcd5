"""Loads a trained drafter of any kind, through mlx-vlm. Importing that takes seconds."""

from typing import Any

import mlx.core as mx
from mlx_vlm.quant_utils import dequantize_model
from mlx_vlm.utils import load_model

from mlxserve.engine.spec_decode.dflash import DFlashProposer
from mlxserve.engine.spec_decode.drafter import Drafter
from mlxserve.engine.spec_decode.eagle3 import Eagle3Proposer
from mlxserve.engine.spec_decode.gemma_assistant import GemmaAssistantProposer
from mlxserve.engine.spec_decode.mtp import EmbeddedHead, MTPProposer
from mlxserve.engine.traits import Traits
from mlxserve.hub.checkpoint import drafters
from mlxserve.hub.checkpoint.drafters import DrafterFiles
from mlxserve.hub.checkpoint.files import read_json
from mlxserve.models.checkpoint import loadable
from mlxserve.models.embeddings import Embeddings
from mlxserve.models.interface import Model


def load_drafter(files: DrafterFiles, model: Model, traits: Traits, float32: bool) -> Drafter:
    """The proposer for these files, on a loaded target. `float32` is as for the target."""
    target = Embeddings(model.language_model, traits.vocabulary)
    config = read_json(files.folder / "config.json")
    own = config.get(drafters.TRAINED_KEY)
    if own and own.get("format") != drafters.TRAINED_FORMAT:
        raise ValueError(f"its format is {own.get('format')}, which needs a newer mlxserve")
    module = _load_module(files, target.dtype, float32)
    match files.kind:
        case drafters.GEMMA_ASSISTANT:
            return GemmaAssistantProposer(module, target)
        case drafters.DFLASH:
            return DFlashProposer(module, target)
        case drafters.EAGLE3:
            return Eagle3Proposer(module, target, len(model.language_model.layers))
    if own:
        return MTPProposer(module, target, own["candidates"], own["window"])
    return MTPProposer(module, target)


def _load_module(files: DrafterFiles, dtype: mx.Dtype, float32: bool) -> Any:
    """The library's module, in the target's number type: another would promote every product."""
    with loadable(files.folder, trust_remote_code=False) as folder:
        if files.embedded:
            module = EmbeddedHead(files).load(folder, lazy=True)
        else:
            module = load_model(folder, lazy=True, trust_remote_code=False)
    module.set_dtype(dtype)
    if float32:
        dequantize_model(module).set_dtype(dtype)
    mx.eval(module.parameters())
    return module
