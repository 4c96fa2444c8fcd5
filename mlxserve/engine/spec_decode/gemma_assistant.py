"""Drafts with Gemma 4's assistant, which has no cache: it attends to the target's own.

A row that is moved keeps what its next token can see. So for one round the assistant, whose query
is a token earlier, misses the oldest key of a sliding window.
"""

from typing import Any

import mlx.core as mx

from mlxserve.engine.kv_cache.cache import KVCache
from mlxserve.engine.kv_cache.feed import Feed, attention_pass
from mlxserve.engine.kv_cache.manager import Batch
from mlxserve.engine.spec_decode.backlog import Run
from mlxserve.engine.spec_decode.drafter import Choose, Drafter, DraftLogits
from mlxserve.models.embeddings import Embeddings


class GemmaAssistantProposer(Drafter):
    """Reads the final hidden state, and the keys and values of the last layer of each kind."""

    hidden_layers = (-1,)

    def __init__(self, module: Any, target: Embeddings) -> None:
        super().__init__(target.vocabulary)
        self.module = module
        self._target = target

    def new_caches(self, kv_bits: int | None) -> list[KVCache]:
        return []

    def extend(self, batch: Batch, run: Run) -> None:
        """There is nothing to append to."""

    def draft(
        self, batch: Batch, tokens: mx.array, hidden: Any, choose: Choose, count: int
    ) -> list[mx.array]:
        cache = batch.model_cache
        module = self.module
        drafts = [tokens]
        # Every draft token is a query at the position of the target's last, which writes nothing.
        cache.advance([-1] * len(tokens))
        offsets = mx.array(cache.lengths)
        with attention_pass([Feed.rectangle(cache, 1)], offsets):
            for ahead in range(count):
                inputs = mx.concatenate([self._target.embed(drafts[-1]), hidden], axis=-1)
                state = module.pre_projection(inputs)
                for layer in module.model.layers:
                    shared = cache.last_layer(sliding=layer.self_attn.is_sliding)
                    keys_and_values = shared.read(layer.self_attn.head_dim)
                    mask = shared.make_mask(1)
                    state, _, _ = layer(state, mask, shared_kv=keys_and_values, offset=offsets)
                state = module.model.norm(state)
                hidden = module.post_projection(state)
                drafts.append(choose(self._logits(state), ahead))
        return drafts[1:]

    def _logits(self, state: mx.array) -> DraftLogits:
        module, embedding = self.module, self.module.model.embed_tokens
        clusters = module.masked_embedding
        if clusters is None:
            head = embedding.as_linear if module.config.tie_word_embeddings else module.lm_head
            return DraftLogits(head(state[:, 0]))
        # The small models score only the tokens of the likeliest clusters.
        best = mx.argpartition(clusters.centroids(state[:, 0]), -clusters.top_k, axis=-1)
        members = clusters.token_ordering.reshape(clusters.num_centroids, -1)
        ids = members[best[:, -clusters.top_k :]].flatten(1).astype(mx.uint32)
        return DraftLogits((state @ embedding(ids).swapaxes(1, 2))[:, 0], ids)
