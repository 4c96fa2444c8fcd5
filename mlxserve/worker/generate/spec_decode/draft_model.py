"""Proposes draft tokens with a smaller model, whose cache is the second of each batch.

The draft model may lag. It is owed the tokens of plain steps and takes many in one pass, so it
costs next to nothing while it is not drafting.
"""

from collections.abc import Collection
from typing import Protocol, cast

import mlx.core as mx

from mlxserve.worker.generate.kv_cache.cache import KVCache
from mlxserve.worker.generate.kv_cache.manager import Batch
from mlxserve.worker.generate.model_io import Media, ModelOutput
from mlxserve.worker.generate.sampling.sampler import Draw, sample

_MAX_DEFERRED = 64


class DraftRunner(Protocol):
    """The part of a `ModelRunner` that a draft model needs."""

    def new_caches(self) -> list[KVCache]: ...

    def forward(
        self, cache: KVCache, tokens: mx.array, media: Media | None = None, rewindable: bool = False
    ) -> ModelOutput: ...

    def rollback(self, cache: KVCache, output: ModelOutput, kept: list[int]) -> None: ...


class DraftModelProposer:
    """Keeps a draft model's cache in step with the target's, and drafts from it."""

    def __init__(self, runner: DraftRunner, vocabulary: int, target_vocabulary: int) -> None:
        self.runner = runner
        self._vocabulary, self._target_vocabulary = vocabulary, target_vocabulary
        self._deferred: dict[Batch, list[mx.array]] = {}

    def propose(
        self, batch: Batch, inputs: mx.array, draws: list[Draw], count: int
    ) -> list[list[int]]:
        """Draft tokens for each row. They are drawn with the target's noise, so they agree more."""
        self.catch_up()
        cache, drafts = batch.caches[1], [inputs]
        cache.reserve(count + 1, windows=True)
        state = cache.recurrent.state()
        for ahead in range(count):
            logits = self.runner.forward(cache, self._known(drafts[-1][:, None])).logits[:, -1]
            missing = max(self._target_vocabulary - logits.shape[1], 0)
            logits = mx.pad(logits, [(0, 0), (0, missing)], constant_values=-mx.inf)
            shifted = [draw._replace(position=draw.position + ahead) for draw in draws]
            drafts.append(sample(logits[:, : self._target_vocabulary], shifted))
            mx.async_eval(drafts[-1])
        cache.recurrent.restore(state)
        cache.advance([-count] * len(draws))
        return cast(list[list[int]], mx.stack(drafts[1:], axis=1).tolist())

    def follow(self, batch: Batch, tokens: mx.array, kept: list[int] | None = None) -> None:
        """Feed it tokens that the target has been fed, of which each row keeps this many."""
        self._catch_up(batch)
        cache = batch.caches[1]
        output = self.runner.forward(cache, self._known(tokens), rewindable=kept is not None)
        if kept:
            self.runner.rollback(cache, output, kept)
        mx.async_eval(cache.arrays())

    def defer(self, batch: Batch, tokens: mx.array) -> None:
        """Note a plain step's tokens, to be fed later."""
        self._deferred.setdefault(batch, []).append(tokens)
        if len(self._deferred[batch]) >= _MAX_DEFERRED:
            self.catch_up()

    def catch_up(self) -> None:
        """Feed it all deferred tokens. Call this before any row is moved or released."""
        for batch in list(self._deferred):
            self._catch_up(batch)

    def keep_only(self, batches: Collection[Batch]) -> None:
        """Forget what any other batch is owed: its rows have failed."""
        self._deferred = {batch: own for batch, own in self._deferred.items() if batch in batches}

    def _catch_up(self, batch: Batch) -> None:
        if steps := self._deferred.pop(batch, None):
            self.follow(batch, mx.concatenate(steps, axis=1))

    def _known(self, tokens: mx.array) -> mx.array:
        """Tokens within its vocabulary. A family's sizes pad theirs differently."""
        return mx.minimum(tokens, self._vocabulary - 1)
