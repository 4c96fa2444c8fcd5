"""The adapter over models that give one vector or one score for a whole input."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import KVCache
from mlx_lm.utils import dequantize_model
from mlx_vlm.models import pooling as pools

from mlxserve.engine.prefill_budget import MAX_TOKENS, bounded
from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.detect import ENCODERS
from mlxserve.models import seams
from mlxserve.models.arrays import arrays_in
from mlxserve.models.gelu import has_slow_gelu, use_polynomial_gelu
from mlxserve.models.loading import load_weights
from mlxserve.worker.tasks.embed.loaders import loader_for

# In float16, padding that is a whole local window away from any token gives ModernBERT a NaN.
MAX_PADDING = 32
_POOLS = {
    "mean": pools.mean_pooling,
    "cls": pools.cls_pooling,
    "max": pools.max_pooling,
    "last": pools.lasttoken_pooling,
}


class EncoderInput(NamedTuple):
    """One row of a batch."""

    tokens: list[int]
    # Token type ids: which text of a pair each token belongs to.
    types: list[int]
    is_truncated: bool = False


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
        load = loader_for(checkpoint.config["model_type"], ranks=not pooling)
        self._module = load_weights(checkpoint, float32, trusted, load, dequantize_model)
        self._config = checkpoint.config
        self._pooling = pooling
        self._yes_no_tokens = yes_no_tokens
        dtypes = (array.dtype for array in arrays_in(self._module.parameters()))
        floating = next(dtype for dtype in dtypes if mx.issubdtype(dtype, mx.floating))
        self.dtype = str(floating).rpartition(".")[2]
        if has_slow_gelu(floating):
            use_polynomial_gelu(self._module)

    def run(self, rows: list[EncoderInput]) -> mx.array:
        """Run a padded batch, and return a float32 vector or score for each row."""
        tokens = _pad([row.tokens for row in rows], self._config.get("pad_token_id") or 0)
        mask = _pad([[1] * len(row.tokens) for row in rows], 0)
        if self._config["model_type"] == "gemma3_text":
            hidden = self._run_both_ways(tokens, mask)
        elif self._config["model_type"] in ENCODERS:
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
        if self._pooling:
            result = _POOLS[self._pooling](result, mask)
            # EmbeddingGemma's Dense stages.
            for dense in self._module.get("dense", []):
                result = dense(result)
        return result

    def _run_both_ways(self, tokens: mx.array, mask: mx.array) -> mx.array:
        """EmbeddingGemma's hidden states. mlx-vlm would give its sliding layers the whole input."""
        trunk, positions = self._module.model, mx.arange(tokens.shape[1])
        distances = mx.abs(positions[:, None] - positions)
        # Padding attends to itself, so that no query is left without a key.
        full = mask[:, None, None, :].astype(mx.bool_) | (distances == 0)
        windowed = full & (distances <= trunk.window_size // 2)

        def within_window(_: Any, call: Callable[..., Any], arguments: Any, options: Any) -> Any:
            return call(arguments[0], windowed)

        sliding = [layer for layer in trunk.layers if layer.self_attn.is_sliding]
        with seams.hooked(sliding, within_window):
            hidden: mx.array = trunk(tokens, mask=full)
        return hidden

    def _run_decoder(self, tokens: mx.array) -> mx.array:
        """A decoder's hidden states, with chunked prefill for a long input.

        Padding is on the right, so under a causal mask no token attends to it.
        """
        trunk, length = self._module.model, tokens.shape[1]
        if length <= MAX_TOKENS:
            whole: mx.array = trunk(tokens)
            return whole
        cache = [KVCache() for _ in trunk.layers]
        pieces = []
        done = 0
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


def _pad(rows: list[list[int]], pad: int) -> mx.array:
    width = max(map(len, rows))
    return mx.array([row + [pad] * (width - len(row)) for row in rows])
