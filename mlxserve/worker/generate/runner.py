"""A model as the engine runs it: with its kind of cache, and its sources of drafts."""

import itertools
from dataclasses import replace
from typing import cast

import mlx.core as mx

from mlxserve.core.errors import Fault, ServeError
from mlxserve.worker.generate.batch import Batch, Drafts
from mlxserve.worker.generate.kv_cache.cache import BatchCache, Cache, SoloCache
from mlxserve.worker.generate.kv_cache.prefix import PrefixCache
from mlxserve.worker.generate.pending import Sampled
from mlxserve.worker.generate.probe import measure
from mlxserve.worker.generate.sampling.sampler import Draw
from mlxserve.worker.generate.spec_decode.draft_model import PairedCache
from mlxserve.worker.generate.spec_decode.policy import MODEL, Plan, Speculator
from mlxserve.worker.models.interface import Model


class ModelRunner:
    def __init__(
        self,
        model: Model,
        kv_bits: int | None = None,
        speculation: bool = True,
        draft: Model | None = None,
    ) -> None:
        self.model, self._draft, self._kv_bits = model, draft, kv_bits
        self.traits = own = measure(model, kv_bits)
        if kv_bits and own.unbatched_because:
            raise _refusal("--kv-bits", f"with this model: {own.unbatched_because}")
        self.speculates = speculation and own.takes_drafts
        self.speculator = Speculator(has_draft_model=draft is not None)
        if draft:
            other = measure(draft, kv_bits)
            if not own.takes_drafts or not other.takes_drafts:
                raise _refusal("--draft-model", "unless both models' caches can be rewound")
            self._vocabularies = own.vocabulary, other.vocabulary
            self.traits = replace(
                own,
                needs_snapshots=own.needs_snapshots or other.needs_snapshots,
                token_bytes=own.token_bytes + other.token_bytes,
                state_bytes=own.state_bytes + other.state_bytes,
            )

    def new_cache(self) -> Cache:
        if self.traits.unbatched_because:
            return SoloCache(self.model)
        cache = BatchCache(self.model, self._kv_bits)
        if self._draft is None:
            return cache
        return PairedCache(cache, BatchCache(self._draft, self._kv_bits), self._vocabularies)

    def new_prefixes(self, capacity: int) -> PrefixCache:
        return PrefixCache(capacity, self.traits.needs_snapshots)

    def recover(self, error: Exception) -> None:
        """After a failed step. If the device itself is gone this raises, and ends the worker."""
        mx.eval(mx.ones(1) + 1)

    def speculate(self, batch: Batch, plan: Plan) -> list[Sampled]:
        rows, count = batch.sequences, plan.width - 1
        if plan.source == MODEL:
            draws = [Draw(each.sampling, each.seed, each.launched) for each in rows]
            proposed = cast(PairedCache, batch.cache).propose(batch.inputs, draws, count)
            guesses = cast(Drafts, proposed.tolist())
        else:
            guesses = [self.speculator.look_up(each, count) for each in rows]
        drafts = list(map(_before_any, guesses, (each.end_tokens for each in rows)))
        before = [each.accepted for each in rows]
        results = batch.verify(drafts, plan.width)
        if plan.source == MODEL:
            for each, own, earlier in zip(rows, drafts, before, strict=True):
                self.speculator.rate_model(each, len(own), each.accepted - earlier)
        return results


def _before_any(tokens: list[int], ends: frozenset[int]) -> list[int]:
    return list(itertools.takewhile(lambda token: token not in ends, tokens))


def _refusal(flag: str, reason: str) -> ServeError:
    return ServeError(f"{flag} cannot be used {reason}", Fault.UNSUPPORTED, "model")
