"""Reads sizes and types from a parsed config.json."""

from typing import Any

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "n_ctx", "seq_length")
_TEXT_CONFIG_KEYS = ("text_config", "llm_config", "language_config")


def media_config(config: dict[str, Any]) -> dict[str, Any]:
    """The table that describes a model's towers. Qwen's Omni models nest it."""
    nested = config.get("thinker_config")
    return nested if isinstance(nested, dict) else config


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's config, which a multimodal checkpoint nests."""
    for key in _TEXT_CONFIG_KEYS:
        nested = media_config(config).get(key)
        if nested and isinstance(nested, dict):
            return nested
    return config


def text_setting(config: dict[str, Any], *keys: str) -> int | None:
    """The first of `keys` that is a positive integer in the language model's config."""
    for table in (text_config(config), config):
        for key in keys:
            if isinstance(table.get(key), int) and table[key] > 0:
                return int(table[key])
    return None


def precision(config: dict[str, Any]) -> str | None:
    """The weights' quantization or dtype, such as 4bit, mxfp4 or bfloat16."""
    scheme = config.get("quantization") or config.get("quantization_config")
    if isinstance(scheme, dict):
        mode = scheme.get("mode") or scheme.get("quant_method") or "affine"
        if mode == "affine" and "bits" in scheme:
            return f"{scheme['bits']}bit"
        return str(mode)
    for table in (config, text_config(config)):
        dtype = table.get("dtype") or table.get("torch_dtype")
        if dtype:
            return str(dtype)
    return None


def trained_context(config: dict[str, Any]) -> int | None:
    """The context length that the config declares."""
    return text_setting(config, *_CONTEXT_KEYS)
