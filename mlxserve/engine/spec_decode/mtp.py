"""Drafts with a multi-token prediction (MTP) head: Qwen3.5's and 3.6's, or one trained here."""

from typing import Any

import mlx.core as mx

from mlxserve.engine.kv_cache.cache import KVCache
from mlxserve.engine.spec_decode.autoregressive import AutoregressiveHead
from mlxserve.engine.spec_decode.drafter import DraftLogits
from mlxserve.models.embeddings import Embeddings


class MTPProposer(AutoregressiveHead):
    """Reads the target's final hidden state, and shares its embeddings and its output head.

    The heads of other families are subclasses with their own `forward`.
    """

    hidden_layers = (-1,)

    def __init__(
        self,
        module: Any,
        target: Embeddings,
        candidates: list[int] | None = None,
        window: int | None = None,
    ) -> None:
        """A head trained here drafts only common `candidates`, and attends within a `window`."""
        super().__init__(module, target.vocabulary)
        self.target = target
        self._window = window
        self._ids = mx.array(candidates, mx.uint32) if candidates else None
        self._output_head = target.output_head(self._ids)

    def forward(self, cache: KVCache, tokens: mx.array, state: mx.array) -> mx.array:
        count = tokens.shape[1]
        positions = mx.array([list(range(start, start + count)) for start in cache.lengths])
        mask = cache.layers[0].make_mask(count, window_size=self._window)
        embedded = self.target.embed(tokens)
        return run_head(self.module, embedded, state, positions, mask, cache.layers)

    def logits(self, state: mx.array) -> DraftLogits:
        return DraftLogits(self._output_head(state), self._ids)


def run_head(
    module: Any, embedded: mx.array, state: mx.array, positions: mx.array, mask: Any, caches: Any
) -> mx.array:
    """The head's forward pass, as the engine and training both run it."""
    inputs = [module.pre_fc_norm_embedding(embedded), module.pre_fc_norm_hidden(state)]
    state = module.fc(mx.concatenate(inputs, axis=-1))
    for layer, cache in zip(module.layers, caches, strict=True):
        state = layer(state, mask=mask, cache=cache, position_ids=positions)
    normed: mx.array = module.norm(state)
    return normed
