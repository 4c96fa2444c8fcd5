"""Drafts with a smaller model of the same vocabulary."""

from dataclasses import replace
from typing import Any, Protocol

import mlx.core as mx

from mlxserve.engine.kv_cache.cache import KVCache
from mlxserve.engine.kv_cache.manager import Batch
from mlxserve.engine.model_io import ModelOutput
from mlxserve.engine.spec_decode.backlog import Run
from mlxserve.engine.spec_decode.drafter import Choose, Drafter, DraftLogits
from mlxserve.engine.traits import Traits
from mlxserve.protocol.errors import Fault, ServeError


class DraftRunner(Protocol):
    """The part of a `ModelRunner` that a draft model needs."""

    traits: Traits

    def new_caches(self) -> list[KVCache]: ...

    def forward(
        self, cache: KVCache, tokens: mx.array, rewindable: bool = False
    ) -> ModelOutput: ...

    def rollback(self, output: ModelOutput, kept: list[int]) -> None: ...


class DraftModelProposer(Drafter):
    """A whole model, with a runner of its own. It reads only tokens."""

    def __init__(self, runner: DraftRunner, vocabulary: int) -> None:
        super().__init__(vocabulary)
        self._runner = runner
        if not runner.traits.draft_widths:
            message = "--draft-model cannot be used: its cache cannot be rewound"
            raise ServeError(message, Fault.UNSUPPORTED, "model")

    def new_caches(self, kv_bits: int | None) -> list[KVCache]:
        return self._runner.new_caches()

    def traits(self, target: Traits) -> Traits:
        draft = self._runner.traits
        return replace(
            super().traits(target),
            ungrouped_because=target.ungrouped_because or draft.ungrouped_because,
            unpacked_because=target.unpacked_because or draft.ungrouped_because,
            needs_snapshots=target.needs_snapshots or draft.needs_snapshots,
            snapshots_in_pass=target.snapshots_in_pass and not draft.needs_snapshots,
            recurrent_bytes=target.recurrent_bytes + draft.recurrent_bytes,
            window=max(target.window, draft.window),
            window_token_bytes=target.window_token_bytes + draft.window_token_bytes,
            score_bytes=max(target.score_bytes, draft.score_bytes),
        )

    def extend(self, batch: Batch, run: Run) -> None:
        cache, ragged = batch.drafter_cache, len(set(run.counts)) > 1
        output = self._runner.forward(cache, self._known(run.tokens), rewindable=ragged)
        if ragged:
            self._runner.rollback(output, run.counts)

    def draft(
        self, batch: Batch, tokens: mx.array, hidden: Any, choose: Choose, count: int
    ) -> list[mx.array]:
        cache = batch.drafter_cache
        drafts = [tokens]
        cache.reserve(count + 1, windows=True)
        state = cache.recurrent.state()
        for ahead in range(count):
            logits = self._runner.forward(cache, self._known(drafts[-1])).logits[:, -1]
            drafts.append(choose(DraftLogits(logits), ahead))
            # A pass of many layers takes Python long enough to be worth overlapping.
            mx.async_eval(drafts[-1], state)
        cache.recurrent.restore(state)
        cache.advance([-count] * len(tokens))
        return drafts[1:]

    def _known(self, tokens: mx.array) -> mx.array:
        """Tokens within its vocabulary. A family's sizes pad theirs differently."""
        return mx.minimum(tokens, self._runner.traits.vocabulary - 1)
