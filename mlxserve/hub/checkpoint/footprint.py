"""The sizes that go into a memory estimate: a model's cache, and the margins around it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlxserve.hub.checkpoint.model_config import text_config, text_setting

# The worker process itself, and the activations of one forward pass.
PROCESS_BYTES = 2**28
# The KV cache keeps spare rows and token slots, so that it is seldom reallocated.
CACHE_OVERHEAD = 1.4
# A row's buffer grows by multiples of this many tokens.
CACHE_GROWTH = 256
# It has spare slots for this share of its tokens.
CACHE_SLACK = 1 / 16
# A row with buffers of its own has no spare rows beside it. It pays only for its spare slots, and
# for the sixteenth of it that exists twice while it moves.
LONE_OVERHEAD = 1.15
_MAX_WORKING_BYTES = 2**30
_MIN_CONTEXT = 256

# What mlx-lm assumes where a config is silent, for each `model_type` that starts with these.
_FAMILY_DEFAULTS = {
    "cohere2": {"sliding_window_pattern": 4, "sliding_window": 4096},
    "gemma3": {
        "sliding_window_pattern": 6,
        "sliding_window": 512,
        "head_dim": 256,
        "num_key_value_heads": 4,
    },
    "gemma4": {"sliding_window_pattern": 5, "sliding_window": 512, "global_head_dim": 512},
    "gpt_oss": {"sliding_window_pattern": 2, "sliding_window": 128},
    "llama4": {"sliding_window_pattern": 4},
    "olmo3": {"sliding_window_pattern": 4},
    "qwen3_5": {"full_attention_interval": 4, "linear_conv_kernel_dim": 4},
    "qwen3_next": {"full_attention_interval": 4},
}
# Families with latent attention for which mlx-lm caches each head's keys and values.
_EXPANDED_LATENTS = ("deepseek_v2", "minicpm3", "youtu_llm")
# The names that configs give to each kind of layer.
_FULL_LAYERS = ("full_attention", "attention", "*")
_WINDOW_LAYERS = ("sliding_attention", "chunked_attention")
_RECURRENT_LAYERS = ("linear_attention", "mamba", "conv", "M")


@dataclass(frozen=True)
class CacheShape:
    """The cache of one sequence, in elements over all layers. A part that is unknown is 0."""

    # Full attention's keys and values, for one token.
    token_elements: int = 0
    # The sliding window's size in tokens, and its keys and values for one token.
    window: int = 0
    window_token_elements: int = 0
    # Recurrent state: the last inputs of convolutions, and matrices that are always float32.
    convolution_elements: int = 0
    matrix_elements: int = 0

    def token_bytes(self, itemsize: int, kv_bits: int | None = None) -> float:
        """The bytes that each token adds. `itemsize` is that of the model's activations."""
        if not kv_bits:
            return self.token_elements * itemsize
        # Each group of 32 elements also stores a scale and a bias.
        return self.token_elements * (kv_bits / 8 + 2 * itemsize / 32)

    def recurrent_bytes(self, itemsize: int) -> int:
        return self.convolution_elements * itemsize + self.matrix_elements * 4

    def fixed_bytes(self, itemsize: int) -> int:
        """The bytes of windows and recurrent state, which neither grow nor are quantized."""
        slots = capacity_for(self.window, self.window)
        return slots * self.window_token_elements * itemsize + self.recurrent_bytes(itemsize)


def footprint(weight_bytes: int) -> int:
    """The memory needed to load a model, with the smallest KV cache that is of any use."""
    return weight_bytes + PROCESS_BYTES + min(weight_bytes // 4, _MAX_WORKING_BYTES)


def capacity_for(tokens: int, window: int | None = None) -> int:
    """The slots to allocate, with enough to spare that the buffers seldom have to move."""
    slack = int(tokens * CACHE_SLACK) if window is None else CACHE_GROWTH // 2
    return math.ceil((tokens + slack) / CACHE_GROWTH) * CACHE_GROWTH


def fitting_context(
    memory: int, weight_bytes: int, token_bytes: float, fixed_bytes: float
) -> int | None:
    """The longest sequence that fits in `memory` when no other model is loaded.

    It is the inverse of what the scheduler charges one sequence. None if the model's cache does not
    grow with the sequence.
    """
    if not token_bytes:
        return None
    free = memory - weight_bytes - PROCESS_BYTES - fixed_bytes
    tokens = int(free / (token_bytes * LONE_OVERHEAD)) - CACHE_GROWTH
    return max(tokens, _MIN_CONTEXT)


def cache_shape(config: dict[str, Any]) -> CacheShape:
    """The cache that mlx-lm's model for this config keeps."""
    layers = _count_layers(config)
    convolution_elements, matrix_elements = _recurrent_elements(config)
    return CacheShape(
        token_elements=layers.full * _full_attention_elements(config),
        window=_window(config) if layers.window else 0,
        window_token_elements=layers.window * 2 * _kv_heads(config) * _head_dim(config),
        convolution_elements=layers.recurrent * convolution_elements,
        matrix_elements=layers.recurrent * matrix_elements,
    )


class _LayerCounts(NamedTuple):
    """How many layers keep each kind of cache."""

    full: int = 0
    window: int = 0
    recurrent: int = 0


def _size(config: dict[str, Any], *keys: str) -> int:
    """A size that goes by any of these keys: the config's, or its family's default, or 0."""
    stated = text_setting(config, *keys)
    if stated:
        return stated
    for family, defaults in _FAMILY_DEFAULTS.items():
        if str(config.get("model_type")).startswith(family):
            return defaults.get(keys[0], 0)
    return 0


def _count_layers(config: dict[str, Any]) -> _LayerCounts:
    text = text_config(config)
    family = text.get("model_type")
    # Layers that share an earlier layer's keys and values come last, and keep none.
    total = _size(config, "num_hidden_layers", "n_layer", "num_layers")
    total = max(total - _size(config, "num_kv_shared_layers"), 0)
    if family == "gemma2":
        # mlx-lm gives it no windows, whatever its config lists.
        return _LayerCounts(full=total)
    if family == "falcon_h1":
        return _LayerCounts(full=total, recurrent=total)
    if family == "mamba2":
        return _LayerCounts(recurrent=total)
    for key in ("layer_types", "layers_block_type", "hybrid_override_pattern"):
        kinds = text.get(key)
        if isinstance(kinds, list | str):
            return _count_listed(list(kinds[: total or None]))
    full_indices = text.get("full_attn_idxs")
    if isinstance(full_indices, list):
        return _LayerCounts(full=len(full_indices), recurrent=max(total - len(full_indices), 0))
    interval = _size(config, "full_attention_interval")
    if interval:
        return _LayerCounts(full=total // interval, recurrent=total - total // interval)
    interval = _size(config, "sliding_window_pattern")
    if interval:
        return _LayerCounts(full=total // interval, window=total - total // interval)
    return _LayerCounts(full=total)


def _count_listed(kinds: list[Any]) -> _LayerCounts:
    return _LayerCounts(
        full=sum(kinds.count(name) for name in _FULL_LAYERS),
        window=sum(kinds.count(name) for name in _WINDOW_LAYERS),
        recurrent=sum(kinds.count(name) for name in _RECURRENT_LAYERS),
    )


def _window(config: dict[str, Any]) -> int:
    return _size(config, "sliding_window", "attention_chunk_size", "window_size")


def _query_heads(config: dict[str, Any]) -> int:
    return _size(config, "num_attention_heads", "n_head", "num_heads")


def _kv_heads(config: dict[str, Any]) -> int:
    return _size(config, "num_key_value_heads", "num_kv_heads") or _query_heads(config)


def _head_dim(config: dict[str, Any]) -> int:
    width = _size(config, "hidden_size", "n_embd", "hidden_dim")
    return _size(config, "head_dim") or width // max(_query_heads(config), 1)


def _full_attention_elements(config: dict[str, Any]) -> int:
    """The elements that a token adds to one full-attention layer."""
    text = text_config(config)
    rope_dim = _size(config, "qk_rope_head_dim")
    if text.get("model_type") in _EXPANDED_LATENTS:
        key_dim = _size(config, "qk_nope_head_dim") + rope_dim
        value_dim = _size(config, "v_head_dim") or _head_dim(config)
        return _query_heads(config) * (key_dim + value_dim)
    latent_dim = _size(config, "kv_lora_rank")
    if latent_dim:
        return latent_dim + rope_dim
    heads = _kv_heads(config)
    if text.get("attention_k_eq_v"):
        # Keys and values then share a projection. Both are cached, since only keys are rotated.
        heads = _size(config, "num_global_key_value_heads") or heads
    return 2 * heads * (_size(config, "global_head_dim") or _head_dim(config))


def _recurrent_elements(config: dict[str, Any]) -> tuple[int, int]:
    """The state of one recurrent layer: its convolution's last inputs, and its matrices."""
    if _size(config, "linear_num_value_heads"):
        # A gated delta rule, whose convolution takes queries, keys and values.
        state_dim = _size(config, "linear_key_head_dim")
        width = _size(config, "linear_num_value_heads") * _size(config, "linear_value_head_dim")
        channels = width + 2 * _size(config, "linear_num_key_heads") * state_dim
        kernel = _size(config, "linear_conv_kernel_dim")
    elif _size(config, "conv_L_cache"):
        # A short convolution alone.
        state_dim = 0
        width = channels = _size(config, "hidden_size")
        kernel = _size(config, "conv_L_cache")
    else:
        # Mamba 2, whose convolution takes the input and the projections into and out of the state.
        state_dim = _size(config, "ssm_state_size", "mamba_d_state", "state_size")
        heads = _size(config, "mamba_num_heads", "mamba_n_heads", "num_heads")
        width = heads * _size(config, "mamba_head_dim", "mamba_d_head", "head_dim")
        channels = width + 2 * _size(config, "n_groups", "mamba_n_groups") * state_dim
        kernel = _size(config, "conv_kernel", "mamba_d_conv")
    return max(kernel - 1, 0) * channels, width * state_dim
