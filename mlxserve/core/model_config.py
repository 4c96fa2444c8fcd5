"""Reads sizes and types from a parsed config.json."""

from typing import Any

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "n_ctx", "seq_length")


def text_setting(config: dict[str, Any], *keys: str) -> int | None:
    """The first of `keys` that is a positive integer in the language model's config.

    A multimodal checkpoint nests that config under `text_config`.
    """
    for table in (config.get("text_config"), config):
        for key in keys:
            if isinstance(table, dict) and isinstance(table.get(key), int) and table[key] > 0:
                return int(table[key])
    return None


def precision(config: dict[str, Any]) -> str | None:
    """The weights' quantization or dtype, such as 4bit, mxfp4 or bfloat16."""
    scheme = config.get("quantization") or config.get("quantization_config")
    if isinstance(scheme, dict):
        mode = scheme.get("mode") or scheme.get("quant_method") or "affine"
        return f"{scheme['bits']}bit" if mode == "affine" and "bits" in scheme else str(mode)
    tables = (table for table in (config, config.get("text_config")) if isinstance(table, dict))
    stated = (table.get("dtype") or table.get("torch_dtype") for table in tables)
    return next((str(dtype) for dtype in stated if dtype), None)


def trained_context(config: dict[str, Any]) -> int | None:
    """The context length that the config declares."""
    return text_setting(config, *_CONTEXT_KEYS)
