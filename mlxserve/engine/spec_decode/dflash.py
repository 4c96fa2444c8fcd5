"""Drafts with DFlash, which fills in a whole block of masked tokens in one pass.

Its cache holds keys and values made from the target's hidden states. mlx-vlm's attention has no
mask for rows of unequal length, so its layers' parts are driven from here.
"""

from typing import Any

import mlx.core as mx
from mlx_vlm.models.cache import KVCache as LibraryCache

from mlxserve.engine.kv_cache.attention import attend
from mlxserve.engine.kv_cache.cache import KVCache
from mlxserve.engine.kv_cache.feed import Feed, attention_pass
from mlxserve.engine.kv_cache.manager import Batch
from mlxserve.engine.spec_decode.backlog import Run
from mlxserve.engine.spec_decode.drafter import Choose, Drafter, DraftLogits
from mlxserve.models.embeddings import Embeddings


class DFlashProposer(Drafter):
    """Reads several of the target's layers, and shares its output head."""

    def __init__(self, module: Any, target: Embeddings) -> None:
        super().__init__(target.vocabulary)
        self.module, self._config = module, module.config
        self.hidden_layers = tuple(self._config.target_layer_ids)
        self.max_drafts = self._config.block_size - 1
        self._embed = target.embed if module.embed_tokens is None else module.embed_tokens
        self._output_head = target.output_head()

    def new_caches(self, kv_bits: int | None) -> list[KVCache]:
        # A sliding window is a mask here. As a kind of cache, it would need snapshots.
        return [KVCache([LibraryCache() for _ in self.module.layers], kv_bits)]

    def extend(self, batch: Batch, run: Run) -> None:
        cache, fed = batch.caches[1], run.tokens.shape[1]
        context = self.module.hidden_norm(self.module.fc(run.hidden))
        offsets = mx.array(cache.lengths)
        with attention_pass([Feed.rectangle(cache, fed)], offsets):
            for layer, own in zip(self.module.layers, cache.layers, strict=True):
                self._write(layer.self_attn, own, context, offsets)
        cache.advance([count - fed for count in run.counts])

    def draft(
        self, batch: Batch, tokens: mx.array, hidden: Any, choose: Choose, count: int
    ) -> list[mx.array]:
        cache, config, width = batch.caches[1], self._config, count + 1
        block = mx.pad(tokens, [(0, 0), (0, count)], constant_values=config.mask_token_id)
        state, offsets = self._embed(block), mx.array(cache.lengths)
        bidirectional = [] if config.is_causal else [(0, width)]
        with attention_pass([Feed.rectangle(cache, width, bidirectional)], offsets):
            for layer, own in zip(self.module.layers, cache.layers, strict=True):
                state += self._attend(layer.self_attn, own, layer.input_layernorm(state), offsets)
                state += layer.mlp(layer.post_attention_layernorm(state))
        cache.advance([-width] * len(tokens))
        logits = self._output_head(self.module.norm(state[:, 1:]))
        if cap := config.final_logit_softcapping:
            logits = mx.tanh(logits / cap) * cap
        return [choose(DraftLogits(logits[:, ahead]), ahead) for ahead in range(count)]

    def _write(self, attention: Any, cache: Any, inputs: mx.array, offsets: mx.array) -> Any:
        """Append the keys and values of these inputs, and return all."""
        keys = attention.k_norm(_heads(attention.k_proj(inputs), attention.n_kv_heads))
        values = _heads(attention.v_proj(inputs), attention.n_kv_heads)
        return cache.update_and_fetch(self.module.rope(keys, offset=offsets), values)

    def _attend(self, attention: Any, cache: Any, inputs: mx.array, offsets: mx.array) -> Any:
        queries = attention.q_norm(_heads(attention.q_proj(inputs), attention.n_heads))
        window = self._config.draft_window_size or attention.sliding_window
        output = attend(
            self.module.rope(queries, offset=offsets),
            *self._write(attention, cache, inputs, offsets),
            scale=attention.scale,
            mask=cache.make_mask(inputs.shape[1], window_size=window),
            sinks=attention.attention_sink_bias,
        )
        return attention.o_proj(output.swapaxes(1, 2).flatten(2))


def _heads(projected: mx.array, count: int) -> mx.array:
    """[rows, tokens, all heads] as [rows, heads, tokens, width]."""
    return projected.reshape(*projected.shape[:2], count, -1).swapaxes(1, 2)
