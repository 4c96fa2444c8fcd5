"""Drafts with DFlash, which fills in a whole block of masked tokens in one pass.

Its cache holds keys and values made from the target's hidden states. DFlash2 and DSpark are the
same network, with a cheap step at the end that makes each draft token depend on the one before.
"""

import itertools
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_vlm.models.cache import KVCache as LibraryCache

from mlxserve.engine.kv_cache.cache import KVCache
from mlxserve.engine.kv_cache.feed import Feed, attention_pass
from mlxserve.engine.kv_cache.manager import Batch
from mlxserve.engine.spec_decode.backlog import Run
from mlxserve.engine.spec_decode.block_attention import BlockAttention
from mlxserve.engine.spec_decode.drafter import Choose, Drafter, DraftLogits
from mlxserve.hub.checkpoint.drafters import layers_read
from mlxserve.models.embeddings import Embeddings, drafted_ids

# The keys by which a config says whether a block's tokens see only those before them.
_CAUSALITY_KEYS = ("is_causal", "causal", "dflash_query_causal", "sliding_window_non_causal")


class Place(NamedTuple):
    """What the block's pass gave for one draft token."""

    # [rows, width], after the final norm.
    state: mx.array
    # [rows, vocabulary], whatever the tokens before it turn out to be.
    logits: mx.array


class DFlashProposer(Drafter):
    """Reads several of the target's layers. It shares the embeddings and the head that it lacks."""

    # Whether the place of the last known token gives the first draft, or the first mask's does.
    drafts_at_known_token = False
    embedding_scale = logit_scale = 1.0

    def __init__(self, module: Any, target: Embeddings, config: dict[str, Any]) -> None:
        """`config` is the checkpoint's own, since the library's fills in defaults."""
        super().__init__(target.vocabulary)
        self.module = module
        self._target = target
        self.hidden_layers = tuple(layers_read(config) or module.config.target_layer_ids)
        self.max_drafts = module.config.block_size - 1
        self._dtype = module.norm.weight.dtype
        self._target_head = target.output_head()
        stated = config | (config.get("dflash_config") or {})
        states_causality = any(stated.get(key) is not None for key in _CAUSALITY_KEYS)
        for layer in module.layers:
            if not states_causality:
                # As DFlash's authors train it. mlx-vlm's default has no causal layer.
                layer.self_attn.is_causal = layer.self_attn.is_sliding
            rope = module.rope if getattr(layer, "use_rope", True) else None
            layer.self_attn = BlockAttention(layer.self_attn, rope, module.config)

    def new_caches(self, kv_bits: int | None) -> list[KVCache]:
        # A sliding window is a mask here. As a kind of cache, it would need snapshots.
        return [KVCache([LibraryCache() for _ in self.module.layers], kv_bits)]

    def extend(self, batch: Batch, run: Run) -> None:
        assert run.hidden is not None
        cache, num_fed = batch.drafter_cache, run.tokens.shape[1]
        context = self.module.hidden_norm(self.module.fc(run.hidden.astype(self._dtype)))
        with attention_pass([Feed.rectangle(cache, num_fed)], mx.array(cache.lengths)):
            for layer, layer_cache in zip(self.module.layers, cache.layers, strict=True):
                layer.self_attn.write(context, layer_cache)
        cache.advance([count - num_fed for count in run.counts])

    def draft(
        self, batch: Batch, tokens: mx.array, hidden: Any, choose: Choose, count: int
    ) -> list[mx.array]:
        num_masks = count - 1 if self.drafts_at_known_token else count
        mask_token = self.module.config.mask_token_id
        block = mx.pad(tokens, [(0, 0), (0, num_masks)], constant_values=mask_token)
        states = self._run_block(batch.drafter_cache, block)[:, -count:]
        logits = self._logits(states)
        drafts = [tokens]
        for ahead in range(count):
            place = Place(states[:, ahead], logits[:, ahead])
            drafts.append(choose(self.logits_after(drafts[-1][:, 0], place), ahead))
        return drafts[1:]

    def logits_after(self, previous: mx.array, place: Place) -> DraftLogits:
        """A draft token's logits, now that the token before it is known."""
        return DraftLogits(place.logits)

    def _run_block(self, cache: KVCache, block: mx.array) -> mx.array:
        """The final states of a block of tokens. The cache keeps its length."""
        num_rows, width = block.shape
        state, offsets = self._embed(block), mx.array(cache.lengths)
        layers = zip(self.module.layers, cache.layers, strict=True)
        # A pass has one kind of mask, so neighbouring layers that agree on it share a pass.
        for is_causal, group in itertools.groupby(layers, lambda pair: pair[0].self_attn.is_causal):
            bidirectional = [] if is_causal else [(0, width)]
            with attention_pass([Feed.rectangle(cache, width, bidirectional)], offsets):
                for layer, layer_cache in group:
                    state = layer(state, x_ctx=None, rope=None, cache=layer_cache)
            cache.advance([-width] * num_rows)
        normed: mx.array = self.module.norm(state)
        return normed

    def _embed(self, block: mx.array) -> mx.array:
        if self.module.embed_tokens is None:
            embedded = self._target.embed(block).astype(self._dtype)
        else:
            embedded = _scaled(self.module.embed_tokens(block), self.module.embed_scale)
        return _scaled(embedded, self.embedding_scale)

    def _logits(self, states: mx.array) -> mx.array:
        if self.module.lm_head is None:
            logits = self._target_head(states.astype(self._target.dtype))
        else:
            logits = self.module.lm_head(states)
        logits = _scaled(logits, self.logit_scale)
        cap = self.module.config.final_logit_softcapping
        if cap:
            logits = mx.tanh(logits / cap) * cap
        return logits


class DFlash2Proposer(DFlashProposer):
    """DFlash2 scores a place's likeliest tokens again, by how well each follows the one before."""

    def __init__(self, module: Any, target: Embeddings, config: dict[str, Any]) -> None:
        super().__init__(module, target, config)
        self.embedding_scale = module.config.input_embedding_scale
        self.logit_scale = module.config.output_multiplier

    def logits_after(self, previous: mx.array, place: Place) -> DraftLogits:
        selector = self.module.candidate_selector
        ids = mx.argpartition(place.logits, -selector.top_k, axis=1)[:, -selector.top_k :]
        query = selector.predecessor_codebook(previous) * selector.hidden_projection(place.state)
        affinities = (selector.successor_codebook(ids) @ query[:, :, None])[:, :, 0]
        return DraftLogits(mx.take_along_axis(place.logits, ids, axis=1) + affinities, ids)


class DSparkProposer(DFlashProposer):
    """DSpark adds a bias to a place's logits, from a low-rank table of token pairs."""

    def __init__(self, module: Any, target: Embeddings, config: dict[str, Any]) -> None:
        super().__init__(module, target, config)
        self.drafts_at_known_token = module.config.sample_from_anchor
        self._ids = drafted_ids(module.d2t, target.vocabulary)

    def logits_after(self, previous: mx.array, place: Place) -> DraftLogits:
        logits = self.module.markov_head.apply_step_logits(place.logits, previous)
        return DraftLogits(logits, self._ids)


def _scaled(array: mx.array, scale: float) -> mx.array:
    return array if scale == 1 else array * scale
