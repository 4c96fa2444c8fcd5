"""The attention of DFlash, DFlash2 and DSpark, on the engine's KV cache.

mlx-vlm's has no mask for rows of unequal length. This takes its place in each of the library's
layers and uses its weights, so the rest of a layer runs as the library wrote it.
"""

from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from mlxserve.engine.kv_cache.attention import BatchKVCache, attend


class BlockAttention(Module):
    """One layer's attention: a block's tokens attend to the target's states and to one another."""

    def __init__(self, parts: Any, rope: Any, config: Any) -> None:
        """`parts` is the library's attention. `rope` is None in a layer that has no positions."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.parts = parts
        self._rope = rope
        self.is_causal: bool = parts.is_causal
        self._window = config.draft_window_size or parts.sliding_window
        # Gemma 4's DSpark is trained with a norm on its values. That has no weights, and mlx-vlm
        # leaves it out.
        self._normalizes_values = getattr(config, "model_type", None) == "gemma4_dspark"
        self._epsilon = config.rms_norm_eps

    def write(self, inputs: mx.array, cache: BatchKVCache) -> tuple[Any, Any]:
        """Append the keys and values of these inputs, and return all."""
        parts = self.parts
        keys = _heads(parts.k_proj(inputs), parts.n_kv_heads)
        values = _heads(parts.v_proj(inputs), parts.n_kv_heads) if "v_proj" in parts else keys
        if self._normalizes_values:
            values = mx.fast.rms_norm(values, None, self._epsilon)
        return cache.update_and_fetch(self._rotated(parts.k_norm(keys), cache), values)

    def __call__(
        self, inputs: mx.array, context: None, rope: Any, cache: BatchKVCache, projected: None
    ) -> mx.array:
        """Takes the arguments of the library's attention. The context is in the cache already."""
        parts = self.parts
        queries = parts.q_norm(_heads(parts.q_proj(inputs), parts.n_heads))
        keys, values = self.write(inputs, cache)
        attended = attend(
            self._rotated(queries, cache),
            keys,
            values,
            scale=parts.scale,
            mask=cache.make_mask(inputs.shape[1], window_size=self._window),
            sinks=parts.attention_sink_bias,
        )
        output: mx.array = parts.o_proj(attended.swapaxes(1, 2).flatten(2))
        return output

    def _rotated(self, heads: mx.array, cache: BatchKVCache) -> mx.array:
        if self._rope is None:
            return heads
        rotated: mx.array = self._rope(heads, offset=cache.offset)
        return rotated


def _heads(projected: mx.array, count: int) -> mx.array:
    """[rows, tokens, all heads] as [rows, heads, tokens, width]."""
    return projected.reshape(*projected.shape[:2], count, -1).swapaxes(1, 2)
