"""Drafts with an EAGLE-3 head, in the layout of the Speculators library."""

from typing import Any, cast

import mlx.core as mx

from mlxserve.engine.kv_cache.cache import KVCache
from mlxserve.engine.spec_decode.autoregressive import AutoregressiveHead
from mlxserve.engine.spec_decode.drafter import DraftLogits
from mlxserve.models.embeddings import Embeddings, drafted_ids


class Eagle3Proposer(AutoregressiveHead):
    """Reads a low, a middle and a high layer, and has an output head for common tokens."""

    def __init__(self, module: Any, target: Embeddings, target_layers: int) -> None:
        super().__init__(module, target.vocabulary)
        # The ids are of the layers whose inputs it reads. mlx-vlm's own default counts the head's
        # layers, where it should count the target's.
        ids = module.config.eagle_aux_hidden_state_layer_ids
        ids = ids or (2, target_layers // 2, target_layers - 3)
        self.hidden_layers = tuple(max(layer - 1, 0) for layer in ids)
        self._ids = drafted_ids(module.d2t, target.vocabulary)

    def state_of(self, hidden: mx.array) -> mx.array:
        norm = self.module.input_norm
        fused: mx.array = self.module.fc(hidden if norm is None else norm(hidden))
        return fused

    def forward(self, cache: KVCache, tokens: mx.array, state: mx.array) -> mx.array:
        first, *others = self.module.layers
        mask, offsets = cache.layers[0].make_mask(tokens.shape[1]), mx.array(cache.lengths)
        state = first(self.module.embed_tokens(tokens), state, mask, cache.layers[0], offsets)
        for layer, layer_cache in zip(others, cache.layers[1:], strict=True):
            state = layer(state, mask, layer_cache, offsets)
        return cast(mx.array, state)

    def logits(self, state: mx.array) -> DraftLogits:
        module = self.module
        head = module.embed_tokens.as_linear if module.lm_head is None else module.lm_head
        return DraftLogits(head(module.norm(state)), self._ids)
