"""Estimates a model's memory use from its files, before anything is loaded."""

from typing import Any

from mlxserve.hub.checkpoint.model_config import text_config, text_setting

# The worker process itself, and the activations of one forward pass.
PROCESS_BYTES = 2**28
# The KV cache keeps spare rows and token slots, so that it is seldom reallocated.
CACHE_OVERHEAD = 1.4
# A row's slots are a multiple of the first, and exceed its tokens by the second as a share.
CACHE_GROWTH = 256
CACHE_SLACK = 1 / 16
# A row of more than this many tokens can keep buffers of its own. It then has no spare rows beside
# it: only its spare slots, and a sixteenth of it twice while it moves.
LONE_TOKENS = 4096
LONE_OVERHEAD = 1.15
_MAX_WORKING_BYTES = 2**30
_MIN_CONTEXT = 256


def footprint(weight_bytes: int) -> int:
    """The memory needed to load a model, with the smallest KV cache that is of any use."""
    return weight_bytes + PROCESS_BYTES + min(weight_bytes // 4, _MAX_WORKING_BYTES)


def capacity_for(tokens: int, window: int | None = None) -> int:
    """The slots to allocate, with enough to spare that the buffers seldom have to move."""
    slack = int(tokens * CACHE_SLACK) if window is None else CACHE_GROWTH // 2
    return -(-(tokens + slack) // CACHE_GROWTH) * CACHE_GROWTH


def fitting_context(memory: int, weight_bytes: int, token_bytes: float) -> int | None:
    """The longest sequence that fits in `memory` when no other model is loaded.

    None if the model's cache does not grow with the sequence.
    """
    if not token_bytes:
        return None
    free = memory - weight_bytes - PROCESS_BYTES
    return max(int(free / token_bytes / CACHE_OVERHEAD), _MIN_CONTEXT)


def kv_elements_per_token(config: dict[str, Any]) -> int:
    """The KV cache elements that one token adds, over all full-attention layers.

    0 if the config does not say.
    """

    def size(*keys: str) -> int:
        return text_setting(config, *keys) or 0

    heads = size("num_attention_heads", "n_head", "num_heads")
    head_dim = size("head_dim") or size("hidden_size", "n_embd", "hidden_dim") // (heads or 1)
    per_layer = 2 * (size("num_key_value_heads", "num_kv_heads") or heads) * head_dim
    if rank := size("kv_lora_rank"):
        per_layer = rank + size("qk_rope_head_dim")
    layers = size("num_hidden_layers", "n_layer", "num_layers") - size("num_kv_shared_layers")
    return per_layer * _full_layers(config, layers)


def kv_element_bytes(itemsize: int, kv_bits: int | None) -> float:
    """The bytes that one KV cache element takes.

    When quantized, each group of 32 also stores a scale and a bias.
    """
    return kv_bits / 8 + 2 * itemsize / 32 if kv_bits else itemsize


def _full_layers(config: dict[str, Any], layers: int) -> int:
    """Count the layers with full attention, as opposed to sliding-window or recurrent ones."""
    text = text_config(config)
    for key in ("layer_types", "layers_block_type", "hybrid_override_pattern"):
        if isinstance(kinds := text.get(key), list | str):
            return sum(kind in ("full_attention", "attention", "*") for kind in kinds[:layers])
    interval = text_setting(config, "full_attention_interval", "sliding_window_pattern")
    return max(layers, 0) // (interval or (6 if "gemma3" in str(config.get("model_type")) else 1))
