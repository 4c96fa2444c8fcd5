"""What MTP and EAGLE heads share: a layer that predicts the next hidden state, and runs on its own.

Slot i of a head's cache is made from the target's hidden state at token i, and token i + 1. So the
last slot of a cached prefix was made with the token that followed it then. If another follows now,
that one slot is left as it is: computing it would take a whole pass, and no answer changes.
"""

from abc import abstractmethod
from contextlib import AbstractContextManager
from typing import Any

import mlx.core as mx
from mlx_vlm.models.cache import KVCache as LibraryCache

from mlxserve.engine.kv_cache.cache import KVCache
from mlxserve.engine.kv_cache.feed import Feed, attention_pass
from mlxserve.engine.kv_cache.manager import Batch
from mlxserve.engine.spec_decode.backlog import Run
from mlxserve.engine.spec_decode.drafter import Choose, Drafter, DraftLogits


class AutoregressiveHead(Drafter):
    """A head that drafts a token at a time, each from the state that it predicted before."""

    def __init__(self, module: Any, vocabulary: int) -> None:
        super().__init__(vocabulary)
        self.module = module

    @abstractmethod
    def forward(self, cache: KVCache, tokens: mx.array, state: mx.array) -> mx.array:
        """The states after these tokens, from those before them. The cache is ready for a pass."""

    @abstractmethod
    def logits(self, state: mx.array) -> DraftLogits:
        """Of the token that follows a state [rows, width]."""

    def state_of(self, hidden: mx.array) -> mx.array:
        """The target's hidden states, as the head's own."""
        return hidden

    def attending(self, feed: Feed) -> AbstractContextManager[None]:
        """Surrounds each of its passes."""
        return attention_pass([feed], max(feed.cache.lengths))

    def new_caches(self, kv_bits: int | None) -> list[KVCache]:
        return [KVCache([LibraryCache() for _ in self.module.layers], kv_bits)]

    def extend(self, batch: Batch, run: Run) -> None:
        assert run.hidden is not None
        cache, num_fed = batch.drafter_cache, run.tokens.shape[1]
        # Its result is dropped while still lazy, so the last layer computes only keys and values.
        self._pass(cache, run.following, self.state_of(run.hidden))
        cache.advance([count - num_fed for count in run.counts])

    def draft(
        self, batch: Batch, tokens: mx.array, hidden: Any, choose: Choose, count: int
    ) -> list[mx.array]:
        cache = batch.drafter_cache
        state = self.state_of(hidden)
        drafts = [tokens]
        # The last slot is run again, this time for its result.
        cache.advance([-1] * len(tokens))
        for ahead in range(count):
            state = self._pass(cache, drafts[-1], state)
            drafts.append(choose(self.logits(state[:, 0]), ahead))
        cache.advance([1 - count] * len(tokens))
        return drafts[1:]

    def _pass(self, cache: KVCache, tokens: mx.array, state: mx.array) -> mx.array:
        with self.attending(Feed.rectangle(cache, tokens.shape[1])):
            return self.forward(cache, tokens, state)
