"""Loads a trained drafter of any kind, through mlx-vlm. Importing that takes seconds."""

from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_vlm.quant_utils import dequantize_model
from mlx_vlm.utils import load_model

from mlxserve.engine.spec_decode.dflash import DFlash2Proposer, DFlashProposer, DSparkProposer
from mlxserve.engine.spec_decode.drafter import Drafter
from mlxserve.engine.spec_decode.eagle3 import Eagle3Proposer
from mlxserve.engine.spec_decode.gemma_assistant import GemmaAssistantProposer
from mlxserve.engine.spec_decode.glm_mtp import GlmMTPProposer
from mlxserve.engine.spec_decode.head_weights import load_head
from mlxserve.engine.spec_decode.mtp import MTPProposer
from mlxserve.engine.spec_decode.nemotron_mtp import NemotronMTPProposer
from mlxserve.engine.spec_decode.quantizing import quantize_drafter
from mlxserve.engine.traits import Traits
from mlxserve.hub.checkpoint import drafters, heads
from mlxserve.hub.checkpoint.drafters import DrafterFiles
from mlxserve.hub.checkpoint.files import read_json
from mlxserve.models.arrays import arrays_in
from mlxserve.models.checkpoint import loadable
from mlxserve.models.embeddings import Embeddings
from mlxserve.models.interface import Model

_BLOCK_PROPOSERS = {
    drafters.DFLASH: DFlashProposer,
    drafters.DFLASH2: DFlash2Proposer,
    drafters.DSPARK: DSparkProposer,
}
_MTP_PROPOSERS = {
    heads.QWEN: MTPProposer,
    heads.GLM: GlmMTPProposer,
    heads.NEMOTRON: NemotronMTPProposer,
}
# A router's bias stays in float32: its differences are too small for half precision.
_ROUTER_BIAS = "e_score_correction_bias"


def load_drafter(
    files: DrafterFiles, model: Model, traits: Traits, float32: bool, bits: int | None = None
) -> Drafter:
    """The proposer for these files, on a loaded target.

    `float32` is as for the target. With `bits`, the drafter is quantized as it loads.
    """
    target = Embeddings(model.language_model, traits.vocabulary)
    config = read_json(files.folder / "config.json")
    trained_here = config.get(drafters.TRAINED_KEY)
    if trained_here and trained_here.get("format") != drafters.TRAINED_FORMAT:
        raise ValueError(
            f"its format is {trained_here.get('format')}, which needs a newer mlxserve"
        )
    module = _build_module(files, config)
    _read_weights(module, _number_type(files, target), float32, bits)
    if files.kind in _BLOCK_PROPOSERS:
        return _BLOCK_PROPOSERS[files.kind](module, target, config)
    match files.kind:
        case drafters.GEMMA_ASSISTANT:
            return GemmaAssistantProposer(module, target)
        case drafters.EAGLE3:
            return Eagle3Proposer(module, target, len(model.language_model.layers))
    if trained_here:
        return MTPProposer(module, target, trained_here["candidates"], trained_here["window"])
    return _MTP_PROPOSERS[heads.family(config) or heads.QWEN](module, target)


def _build_module(files: DrafterFiles, config: dict[str, Any]) -> Any:
    if files.kind == drafters.MTP:
        return load_head(files, config)
    with loadable(files.folder, trust_remote_code=False) as folder:
        return load_model(folder, lazy=True, trust_remote_code=False)


def _number_type(files: DrafterFiles, target: Embeddings) -> mx.Dtype:
    """The target's, since another would promote every product. Block drafters overflow float16."""
    if files.kind in _BLOCK_PROPOSERS and target.dtype == mx.float16:
        return mx.bfloat16
    dtype: mx.Dtype = target.dtype
    return dtype


def _read_weights(module: Any, dtype: mx.Dtype, float32: bool, bits: int | None) -> None:
    biases = [pair for pair in tree_flatten(module.parameters()) if pair[0].endswith(_ROUTER_BIAS)]
    module.set_dtype(dtype)
    if float32:
        dequantize_model(module).set_dtype(dtype)
    module.load_weights(biases, strict=False)
    quantize_drafter(module, bits)
    # One at a time, so that only one layer is in memory both before and after it is quantized.
    for array in arrays_in(module.parameters()):
        mx.eval(array)
