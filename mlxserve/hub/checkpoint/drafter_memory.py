"""How a drafter is quantized as it loads, and the memory that its weights and its cache take."""

import math
import re
from collections.abc import Sequence
from typing import Any

from mlxserve.hub.checkpoint import drafters, heads
from mlxserve.hub.checkpoint.drafters import DrafterFiles
from mlxserve.hub.checkpoint.files import read_json
from mlxserve.hub.checkpoint.footprint import CacheShape, cache_shape
from mlxserve.hub.checkpoint.model_config import text_config
from mlxserve.hub.checkpoint.weights import find_weights

GROUP_SIZE = 64

# Routers and their like are small, and a rounding error there picks another expert or cluster.
_EXACT_LAYERS = re.compile(
    r"(^|\.)(gate|router|shared_expert_gate|centroids|base_kernel|confidence_head)(\.|$)"
)
# These get 8 bits: the projections that all of the target's states pass through with no residual
# beside them, and the low-rank parts of DFlash2 and DSpark, of which little is read.
_DELICATE_LAYERS = re.compile(
    r"^(model\.)?(fc|pre_projection|post_projection|candidate_selector|markov_head)\."
    r"|(^|\.)(eh_proj|kernel_projection)\."
)
# How the scales of a quantized layer are named: by MLX, in FP8 and in NVFP4.
_SCALES = (".scales", "_scale_inv", ".weight_scale")
_HALF_BYTES = 2
_ATTENTION_KEYS = (
    "hidden_size",
    "head_dim",
    "num_attention_heads",
    "num_key_value_heads",
    "kv_lora_rank",
    "qk_rope_head_dim",
)


def load_bits(files: DrafterFiles, target: dict[str, Any], float32: bool) -> int | None:
    """The bits to quantize a drafter to, for a target with this config. None leaves it as it is.

    A draft step's time goes into reading weights, so beside a 4-bit model a drafter in half
    precision costs four times its share. One that its publisher has quantized is left alone.
    """
    bits = _bits_beside(target)
    if float32 or bits is None:
        return None
    for tensors in files.tensors().values():
        if any(name.endswith(_SCALES) for name in tensors):
            return None
    return bits


def estimated_bytes(stored_bytes: int, config: dict[str, Any], target: dict[str, Any]) -> int:
    """Roughly `added_bytes`, for a drafter of which only the size and the config are known."""
    bits = _bits_beside(target)
    if bits is None or _bits_beside(config):
        return stored_bytes
    return _quantized_bytes({"shape": [stored_bytes // _HALF_BYTES]}, bits)


def _bits_beside(target: dict[str, Any]) -> int | None:
    """The bits that suit the drafter of a model with this config. None if it is not quantized."""
    scheme = target.get("quantization") or target.get("quantization_config")
    if not isinstance(scheme, dict):
        return None
    bits = scheme.get("bits")
    if isinstance(bits, int):
        # Under 4 bits, a small network loses too much.
        return 4 if bits <= 4 else 8
    return 4 if "fp4" in str(scheme).lower() else 8


def layer_bits(name: str, shape: Sequence[int], bits: int) -> int | None:
    """The bits of one weight in a drafter that is quantized to `bits`. None leaves it as it is."""
    if len(shape) < 2 or shape[-1] % GROUP_SIZE or _EXACT_LAYERS.search(name):
        return None
    return 8 if _DELICATE_LAYERS.search(name) else bits


def added_bytes(files: DrafterFiles, target: dict[str, Any], float32: bool = False) -> int:
    """The memory that a drafter's weights add to the estimate for its target's files.

    It is negative for a head that takes less once loaded than it does in those files.
    """
    config = read_json(files.folder / "config.json")
    bits = load_bits(files, target, float32)
    stored_bits = (config.get("quantization") or {}).get("bits", 4)
    # A head among its target's weights is already in the estimate for those, at its plain size.
    counted_files = find_weights(files.folder) if files.embedded else []
    total = 0
    for file, tensors in files.tensors().items():
        for name, tensor in tensors.items():
            plain_bytes = _float32_bytes(tensor, stored_bits) if float32 else _stored_bytes(tensor)
            if file in counted_files:
                total -= plain_bytes
            if files.kind == drafters.MTP and heads.is_targets_own(name):
                continue
            tensor_bits = None
            if bits:
                tensor_bits = layer_bits(heads.bare_name(name, config), tensor["shape"], bits)
            total += _quantized_bytes(tensor, tensor_bits) if tensor_bits else plain_bytes
    trained = config.get(drafters.TRAINED_KEY)
    if trained:
        # It keeps a copy of the output head's rows for the tokens that it may draft.
        itemsize = 4 if float32 else _HALF_BYTES
        total += len(trained["candidates"]) * text_config(config)["hidden_size"] * itemsize
    return total


def drafter_cache_shape(files: DrafterFiles) -> CacheShape:
    """The cache that a drafter keeps for one sequence."""
    config = read_json(files.folder / "config.json")
    if files.kind == drafters.DRAFT_MODEL:
        return cache_shape(config)
    layers = config.get("transformer_layer_config") or text_config(config)
    keys: tuple[str, ...] = _ATTENTION_KEYS
    if "Gemma4DSparkModel" in str(config.get("architectures")):
        keys += ("global_head_dim", "num_global_key_value_heads", "attention_k_eq_v")
    # Every layer is counted as full attention, since a drafter's sliding window is only a mask.
    attention = {key: layers.get(key) for key in keys}
    return cache_shape(attention | {"num_hidden_layers": _attention_layers(files, layers)})


def _attention_layers(files: DrafterFiles, layers: dict[str, Any]) -> int:
    if files.kind == drafters.GEMMA_ASSISTANT:
        return 0
    if files.kind not in (drafters.MTP, drafters.TRAINED):
        return int(layers.get("num_hidden_layers", 1))
    if layers.get("mtp_hybrid_override_pattern"):
        return int(layers["mtp_hybrid_override_pattern"].count("*"))
    if layers.get("mtp_layers_block_type"):
        return int(layers["mtp_layers_block_type"].count("attention"))
    return int(layers.get("mtp_num_hidden_layers", 1))


# Each of these takes a tensor's entry in a safetensors header.


def _stored_bytes(tensor: dict[str, Any]) -> int:
    start, end = tensor["data_offsets"]
    return int(end - start)


def _float32_bytes(tensor: dict[str, Any], stored_bits: int) -> int:
    per_element = 32 / stored_bits if tensor["dtype"] == "U32" else 1
    return int(4 * per_element * math.prod(tensor["shape"]))


def _quantized_bytes(tensor: dict[str, Any], bits: int) -> int:
    # Each group also has a scale and a bias.
    return int(math.prod(tensor["shape"]) * (bits / 8 + 2 * _HALF_BYTES / GROUP_SIZE))
