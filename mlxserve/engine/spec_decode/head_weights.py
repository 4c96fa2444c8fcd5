"""Builds an MTP head's module from its tensors, wherever and however they were published.

Publishers' metadata and configs disagree with their tensors, so the tensors decide.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_vlm.speculative.drafters import nemotron_h_mtp, qwen3_5_mtp
from mlx_vlm.speculative.drafters.mtp_split import MTPSplitter
from mlx_vlm.utils import load_model_weights

from mlxserve.engine.spec_decode.glm_mtp import GlmHead
from mlxserve.hub.checkpoint import heads
from mlxserve.hub.checkpoint.drafters import DrafterFiles

# Qwen stores its norms' weights less 1, and some conversions add it. Nearly all of the two norms
# on the head's inputs are negative without it, and next to none of any norm with it.
_UNSHIFTED_NEGATIVE_SHARE = 0.1


def load_head(files: DrafterFiles, config: dict[str, Any]) -> Any:
    """The head's module, with weights that have not been read. `config` is its folder's."""
    head_config, weights = _Reader(files, config).prepare(files.folder, source_config=config)
    family = heads.family(config)
    module: Any
    if family == heads.GLM:
        module = GlmHead(head_config["text_config"])
    else:
        library = qwen3_5_mtp if family == heads.QWEN else nemotron_h_mtp
        module = library.Model(library.ModelConfig.from_dict(head_config))
    weights = module.sanitize(weights)
    if family == heads.QWEN:
        weights |= _shifted_norms(weights)
    quantization = {"quantization": _stored_quantization(module, weights)}
    return load_model_weights(module, quantization, weights, files.folder, lazy=True)


class _Reader(MTPSplitter):
    """mlx-vlm's reader of heads, for its conversions of FP8 and NVFP4. It gives bare names."""

    output_model_type = "head"

    def __init__(self, files: DrafterFiles, config: dict[str, Any]) -> None:
        self._tensors = files.tensors()
        self._config = config

    def iter_selected(self, source_path: Path, text_config: Any) -> Iterator[tuple[Path, Any]]:
        return ((file, list(names)) for file, names in self._tensors.items())

    def load_shard(self, file: Path, keys: list[str]) -> dict[str, mx.array]:
        shard: Any = mx.load(str(file), format="safetensors")
        return {key: shard[key] for key in keys if not heads.is_targets_own(key)}

    def rename(self, tensors: dict[str, mx.array], text_config: Any) -> dict[str, mx.array]:
        return {heads.bare_name(key, self._config): array for key, array in tensors.items()}


def _shifted_norms(weights: dict[str, mx.array]) -> dict[str, mx.array]:
    """The norms' weights with 1 added, or none if they have it already.

    They are judged together, since some are positive either way.
    """
    norms = {name: array for name, array in weights.items() if "norm" in name}
    if not norms:
        return {}
    negative_share = (mx.concatenate(list(norms.values())) < 0).mean()
    if negative_share < _UNSHIFTED_NEGATIVE_SHARE:
        return {}
    return {name: array + 1 for name, array in norms.items()}


def _stored_quantization(module: Any, weights: dict[str, mx.array]) -> dict[str, Any] | None:
    """A `quantization` table for the layers that are stored quantized, made from their shapes."""
    table: dict[str, Any] = {}
    for path, layer in module.named_modules():
        if f"{path}.scales" not in weights:
            continue
        num_inputs = layer.weight.shape[-1]
        bits = 32 * weights[f"{path}.weight"].shape[-1] // num_inputs
        group_size = num_inputs // weights[f"{path}.scales"].shape[-1]
        if f"{path}.biases" in weights:
            mode = "affine"
        elif group_size == 16:
            mode = "nvfp4"
        else:
            mode = f"mxfp{bits}"
        table[path] = {"bits": bits, "group_size": group_size, "mode": mode}
    if not table:
        return None
    # The library wants defaults too, though no layer is left to them.
    defaults: dict[str, Any] = next(iter(table.values()))
    return defaults | table
