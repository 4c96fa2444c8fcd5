"""The adapter over models that give one vector or one score for a whole input."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.nn.layers.activations import GELU, ReLU, SiLU
from mlx_lm.models.cache import KVCache
from mlx_lm.utils import dequantize_model
from mlx_vlm.embedding_loader import load_embedding_model
from mlx_vlm.models import pooling as pools
from mlx_vlm.reranker_loader import load_sequence_classification_model
from mlx_vlm.utils import load_config

from mlxserve.hub.detect import ENCODERS
from mlxserve.worker.arrays import arrays_in
from mlxserve.worker.embed.gelu import use_polynomial_gelu
from mlxserve.worker.models import text
from mlxserve.worker.models.checkpoint import Checkpoint
from mlxserve.worker.models.loading import load_weights
from mlxserve.worker.prefill_budget import MAX_TOKENS, bounded

# In float16, padding that is a whole local window away from any token gives ModernBERT a NaN.
MAX_PADDING = 32
_POOLS = {
    "mean": pools.mean_pooling,
    "cls": pools.cls_pooling,
    "max": pools.max_pooling,
    "last": pools.lasttoken_pooling,
}
_ACTIVATIONS: dict[str, Callable[[], Any]] = {
    "gelu": GELU,
    "gelu_new": lambda: GELU("tanh"),
    "gelu_pytorch_tanh": lambda: GELU("tanh"),
    "relu": ReLU,
    "silu": SiLU,
    "swish": SiLU,
}


class EncoderInput(NamedTuple):
    """One row of a batch."""

    tokens: list[int]
    # Token type ids: which text of a pair each token belongs to.
    types: list[int]


class Encoder:
    """A loaded embedding model or reranker.

    With `pooling` it embeds. With `yes_no_tokens` it is a decoder that reranks. With neither it is
    a cross-encoder.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        float32: bool,
        trusted: bool,
        pooling: str | None,
        yes_no_tokens: tuple[int, int] | None,
    ) -> None:
        library = load_embedding_model if pooling else load_sequence_classification_model
        load = (
            text.load_module
            if yes_no_tokens
            else functools.partial(_load_with_full_config, library)
        )
        self._module = load_weights(checkpoint, float32, trusted, load, dequantize_model)
        self._config = checkpoint.config
        self._pooling = pooling
        self._yes_no_tokens = yes_no_tokens
        dtypes = (array.dtype for array in arrays_in(self._module.parameters()))
        floating = next(dtype for dtype in dtypes if mx.issubdtype(dtype, mx.floating))
        self.dtype = str(floating).rpartition(".")[2]
        if floating == mx.float32 and mx.default_device() == mx.cpu:
            use_polynomial_gelu(self._module)

    def run(self, rows: list[EncoderInput]) -> mx.array:
        """Run a padded batch, and return a float32 vector or score for each row."""
        tokens = _pad([row.tokens for row in rows], self._config.get("pad_token_id") or 0)
        mask = _pad([[1] * len(row.tokens) for row in rows], 0)
        if self._config["model_type"] in ENCODERS:
            # Most RoBERTa models have only one token type, and the device checks no bounds.
            typed = self._config.get("type_vocab_size", 2) > 1
            types = _pad([row.types for row in rows], 0) if typed else None
            output = self._module(tokens, attention_mask=mask, token_type_ids=types)
            hidden = output.last_hidden_state if self._pooling else output.logits
        else:
            hidden = self._run_decoder(tokens)
        if self._yes_no_tokens:
            hidden = self._yes_log_odds(pools.lasttoken_pooling(hidden, mask), *self._yes_no_tokens)
        result: mx.array = hidden.astype(mx.float32)
        return _POOLS[self._pooling](result, mask) if self._pooling else result

    def _run_decoder(self, tokens: mx.array) -> mx.array:
        """A decoder's hidden states, with chunked prefill for a long input.

        Padding is on the right, so under a causal mask no token attends to it.
        """
        trunk, length = self._module.model, tokens.shape[1]
        if length <= MAX_TOKENS:
            whole: mx.array = trunk(tokens)
            return whole
        cache, pieces, done = [KVCache() for _ in trunk.layers], [], 0
        while done < length:
            count = bounded(MAX_TOKENS, done)
            pieces.append(trunk(tokens[:, done : done + count], cache=cache))
            mx.eval(pieces[-1])
            done += count
        return mx.concatenate(pieces, axis=1)

    def _yes_log_odds(self, hidden: mx.array, yes: int, no: int) -> mx.array:
        head: Any = self._module.get("lm_head") or self._module.model.embed_tokens.as_linear
        logits: mx.array = head(hidden).astype(mx.float32)
        return logits[:, yes : yes + 1] - logits[:, no : no + 1]


def _load_with_full_config(load: Callable[..., Any], folder: Path, **options: Any) -> Any:
    """Load through mlx-vlm, and apply the parts of the config that it ignores.

    It would otherwise give different vectors, with no warning.
    """
    config = load_config(folder)
    # Its ModernBERT has one activation, whichever is named, and refuses to build a head for others.
    module = load(
        folder,
        config=config | _legacy_rope_keys(config) | {"classifier_activation": "gelu"},
        **options,
    )
    if config["model_type"] == "modernbert":
        for layer in module.layers:
            layer.mlp.act = _activation(config, "hidden_activation")
        if "head" in module:
            module.head.act = _activation(config, "classifier_activation")
    return module


def _legacy_rope_keys(config: dict[str, Any]) -> dict[str, Any]:
    """The RoPE keys that transformers 5 moves into `rope_parameters` when it saves a model."""
    rope = config.get("rope_parameters") or {}
    if "rope_theta" in rope:
        return {"rope_theta": rope["rope_theta"], "rope_scaling": rope}
    layer_types = {"global_rope_theta": "full_attention", "local_rope_theta": "sliding_attention"}
    return {key: rope[kind]["rope_theta"] for key, kind in layer_types.items() if kind in rope}


def _activation(config: dict[str, Any], key: str) -> Any:
    if (name := config.get(key, "gelu")) not in _ACTIVATIONS:
        raise ValueError(f"`{key}` is {name!r}, which is not supported")
    return _ACTIVATIONS[name]()


def _pad(rows: list[list[int]], pad: int) -> mx.array:
    width = max(map(len, rows))
    return mx.array([row + [pad] * (width - len(row)) for row in rows])
