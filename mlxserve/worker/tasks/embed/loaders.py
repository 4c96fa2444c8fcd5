"""Builds each family of embedding model and reranker, through the library that has it."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlx.nn.layers.activations import GELU, ReLU, SiLU
from mlx_lm.models import qwen3_vl
from mlx_vlm.embedding_loader import load_embedding_model
from mlx_vlm.models import bert
from mlx_vlm.reranker_loader import load_sequence_classification_model
from mlx_vlm.utils import load_config

from mlxserve.hub.checkpoint.detect import ENCODERS
from mlxserve.models import text
from mlxserve.worker.tasks.embed.mpnet import MPNet

_ACTIVATIONS: dict[str, Callable[[], Any]] = {
    "gelu": GELU,
    "gelu_new": lambda: GELU("tanh"),
    "gelu_pytorch_tanh": lambda: GELU("tanh"),
    "relu": ReLU,
    "silu": SiLU,
    "swish": SiLU,
}


def loader_for(family: str, ranks: bool) -> Callable[..., Any]:
    """A function that takes a folder and the options of mlx-lm's `load_model`."""
    if family == "mpnet":
        classes = MPNet, bert.ModelConfig
        return functools.partial(text.load_module, get_model_classes=lambda config: classes)
    if family == "qwen3_vl":
        return functools.partial(_load_qwen3_vl, ranks)
    if ranks and family not in ENCODERS:
        return text.load_module
    library = load_sequence_classification_model if ranks else load_embedding_model
    return functools.partial(_load_with_full_config, library)


class _Qwen3VLText(qwen3_vl.Model):
    """Qwen3-VL without its vision tower. On text alone, its M-RoPE is Qwen3's RoPE."""

    def sanitize(self, weights: dict[str, Any]) -> dict[str, Any]:
        named: dict[str, Any] = super().sanitize(weights)  # type: ignore[no-untyped-call]
        if "lm_head" in self.language_model:
            return named
        unused = "language_model.lm_head."
        return {name: weight for name, weight in named.items() if not name.startswith(unused)}


def _load_qwen3_vl(ranks: bool, folder: Path, **options: Any) -> Any:
    config = load_config(folder)
    text_config = config["text_config"]
    # An embedder needs no output head, and its checkpoint may have none.
    tied = not ranks or text_config.get(
        "tie_word_embeddings", config.get("tie_word_embeddings", False)
    )
    return text.load_module(
        folder,
        model_config={"text_config": text_config | {"tie_word_embeddings": tied}},
        get_model_classes=lambda config: (_Qwen3VLText, qwen3_vl.ModelArgs),
        **options,
    ).language_model


def _load_with_full_config(load: Callable[..., Any], folder: Path, **options: Any) -> Any:
    """Load through mlx-vlm, and apply the parts of the config that it ignores.

    It would otherwise give different vectors, with no warning.
    """
    config = load_config(folder)
    # Its ModernBERT has one activation, whichever is named, and refuses to build a head for others.
    module = load(
        folder,
        config=config | _keys_for_mlx_vlm(config) | {"classifier_activation": "gelu"},
        **options,
    )
    if config["model_type"] == "modernbert":
        for layer in module.layers:
            layer.mlp.act = _activation(config, "hidden_activation")
        if "head" in module:
            module.head.act = _activation(config, "classifier_activation")
    return module


def _keys_for_mlx_vlm(config: dict[str, Any]) -> dict[str, Any]:
    """The keys that mlx-vlm reads, from where transformers puts them when it saves a model."""
    rope = config.get("rope_parameters") or {}
    if config["model_type"] == "gemma3_text":
        return _gemma_keys(config, rope)
    if "rope_theta" in rope:
        return {"rope_theta": rope["rope_theta"], "rope_scaling": rope}
    layer_types = {"global_rope_theta": "full_attention", "local_rope_theta": "sliding_attention"}
    return {key: rope[kind]["rope_theta"] for key, kind in layer_types.items() if kind in rope}


def _gemma_keys(config: dict[str, Any], rope: dict[str, Any]) -> dict[str, Any]:
    bases = {kind: parameters["rope_theta"] for kind, parameters in rope.items()}
    layer_types = config.get("layer_types") or []
    keys = {
        "rope_global_base_freq": bases.get("full_attention", config.get("rope_theta")),
        "rope_local_base_freq": bases.get("sliding_attention"),
    }
    if "full_attention" in layer_types:
        keys["sliding_window_pattern"] = layer_types.index("full_attention") + 1
    return {key: value for key, value in keys.items() if value}


def _activation(config: dict[str, Any], key: str) -> Any:
    name = config.get(key, "gelu")
    if name not in _ACTIVATIONS:
        raise ValueError(f"`{key}` is {name!r}, which is not supported")
    return _ACTIVATIONS[name]()
