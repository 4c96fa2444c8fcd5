"""What a model will take, estimated from its files before anything is loaded."""

from typing import Any

from mlxserve.core.model_config import text_setting

# The process itself, and the arrays of one forward pass.
PROCESS_BYTES = 2**28
# A cache has spare rows and spare slots, so that it seldom has to move.
CACHE_OVERHEAD = 1.4
_MOST_WORKING_BYTES = 2**30
_SHORTEST_CONTEXT = 256


def footprint(weight_bytes: int) -> int:
    """With the least cache that is worth loading it for."""
    return weight_bytes + PROCESS_BYTES + min(weight_bytes // 4, _MOST_WORKING_BYTES)


def fitting_context(memory: int, weight_bytes: int, token_bytes: float) -> int | None:
    """The longest sequence, when the model is alone. None if its cache does not grow."""
    if not token_bytes:
        return None
    room = memory - weight_bytes - PROCESS_BYTES
    return max(int(room / token_bytes / CACHE_OVERHEAD), _SHORTEST_CONTEXT)


def kv_elements_per_token(config: dict[str, Any]) -> int:
    """How many numbers full attention keeps for each token, or 0 if the config does not say."""

    def size(*keys: str) -> int:
        return text_setting(config, *keys) or 0

    heads = size("num_attention_heads", "n_head", "num_heads")
    width = size("head_dim") or size("hidden_size", "n_embd", "hidden_dim") // (heads or 1)
    in_layer = 2 * (size("num_key_value_heads", "num_kv_heads") or heads) * width
    if rank := size("kv_lora_rank"):
        in_layer = rank + size("qk_rope_head_dim")
    layers = size("num_hidden_layers", "n_layer", "num_layers") - size("num_kv_shared_layers")
    return in_layer * _full_layers(config, layers)


def kv_element_bytes(itemsize: int, kv_bits: int | None) -> float:
    """A quantized group of 32 has a scale and a bias."""
    return kv_bits / 8 + 2 * itemsize / 32 if kv_bits else itemsize


def _full_layers(config: dict[str, Any], layers: int) -> int:
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    for key in ("layer_types", "layers_block_type", "hybrid_override_pattern"):
        if isinstance(kinds := text.get(key), list | str):
            return sum(kind in ("full_attention", "attention", "*") for kind in kinds[:layers])
    every = text_setting(config, "full_attention_interval", "sliding_window_pattern")
    return max(layers, 0) // (every or (6 if "gemma3" in str(config.get("model_type")) else 1))
