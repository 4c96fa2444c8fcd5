"""The execute phase of a step: turns the scheduler's output into runner and sampler calls."""

from dataclasses import dataclass

import mlx.core as mx

from mlxserve.engine.kv_cache.manager import Batch
from mlxserve.engine.model_io import ModelOutput, PrefillInput
from mlxserve.engine.runner import ModelRunner
from mlxserve.engine.sampling.logprobs import read_scores, score
from mlxserve.engine.sampling.step import (
    BatchSampler,
    Drafts,
    PendingStep,
    Sampled,
)
from mlxserve.engine.scheduler import Chunk
from mlxserve.engine.sequence import Sequence
from mlxserve.engine.spec_decode.policy import DraftPlan
from mlxserve.models.interface import Row

# Encoded pictures may take one part in this many of the spare memory.
ENCODER_CACHE_SHARE = 4


@dataclass
class DecodePass:
    """A decode step's forward pass, before anything is sampled from it."""

    rows: list[Sequence]
    batch: Batch
    inputs: mx.array
    drafts: Drafts | mx.array
    output: ModelOutput


class Executor:
    """Runs sequences on a model runner. It decides nothing."""

    def __init__(self, runner: ModelRunner, caches_prefixes: bool) -> None:
        self._runner, self._caches, self._drafter = runner, runner.caches, runner.drafter
        self._caches_prefixes = caches_prefixes
        self._sampler = BatchSampler()
        self._sequences: dict[int, Sequence] = {}

    def start(self, admitted: list[Sequence], spare_bytes: int) -> None:
        """Give new sequences their cached prefixes, and fit all others into the spare memory."""
        prefixes = [sequence.keys[: sequence.computed] for sequence in admitted]
        spare_bytes -= self._runner.model.trim_encoder_cache(spare_bytes // ENCODER_CACHE_SHARE)
        self._caches.prefixes.resize(spare_bytes, spared=prefixes)
        for sequence, keys in zip(admitted, prefixes, strict=True):
            self._sequences[sequence.id] = sequence
            self._caches.allocate(sequence.id, keys)
        self._caches.prefixes.resize(spare_bytes)

    def release(self, sequence: Sequence) -> list[int]:
        """Hand a sequence's KV cache to the prefix cache. Returns the keys that it is for."""
        self._forget(sequence)
        if self._drafter:
            self._drafter.catch_up()
        keys = self._keys(sequence, self._caches.length(sequence.id))
        self._caches.release(sequence.id, keys)
        return keys

    def discard(self, sequence: Sequence, keep_prefixes: bool) -> None:
        """End a sequence that has failed. What it had published stays, or else no prefix does."""
        self._forget(sequence)
        if not keep_prefixes:
            self._caches.discard(sequence.id)
        elif sequence.id in self._caches.batches:
            self._caches.release(sequence.id, [])
        if self._drafter:
            self._drafter.keep_only(self._caches.batches.values())

    def prefill(self, chunk: Chunk) -> bool:
        """Compute a chunk, and return whether it was.

        A picture that it needs is encoded in its place, and the sequence's chunks wait a step.
        """
        sequence, start, end = chunk
        if sequence.finished or sequence.computed != start:
            return False
        if self._runner.model.encode_next(Row(start, sequence.media), end - start):
            return False
        first = sequence.next_to_score or end + 1
        inputs = PrefillInput(
            tokens=sequence.tokens[start:end],
            keys=self._keys(sequence, end),
            snapshots=sorted(at for at in sequence.snapshot_positions if start < at <= end),
            room=sequence.to_prefill + 1,
            wants_logits=first <= end,
            following=sequence.tokens[end],
        )
        logits = self._runner.prefill(sequence.id, inputs, sequence.media)
        if logits is not None and sequence.prompt_scoring:
            following = mx.array(sequence.tokens[first : end + 1], mx.uint32)
            scores = score(
                logits[first - start - 1 :], following, sequence.prompt_scoring.alternatives
            )
            sequence.prompt_scores += read_scores(scores)
        sequence.advance(end - start)
        return True

    def arrange(self, passes: list[list[list[Sequence]]]) -> list[Batch]:
        """A batch for each pass, without the rows whose last chunk failed or was put off."""
        batches = []
        for groups in passes:
            ready = ([s.id for s in group if not (s.to_prefill or s.finished)] for group in groups)
            if ids := list(filter(None, ready)):
                if self._drafter and not self._caches.is_arranged(ids):
                    self._drafter.catch_up()
                batches.append(self._caches.arrange(ids))
        return batches

    def decode(self, batch: Batch, plan: DraftPlan) -> DecodePass:
        """Build the pass that feeds each row its last token, and then its draft tokens."""
        rows, count = [self._sequences[id] for id in batch.ids], plan.width - 1
        inputs = self._sampler.last_tokens(rows)
        tokens = inputs[:, None]
        drafts = plan.proposer.propose(rows, count) if plan.proposer else [[] for _ in rows]
        if isinstance(drafts, mx.array):
            tokens = mx.concatenate([tokens, drafts], axis=1)
        elif count:
            padded = [own + [0] * (count - len(own)) for own in drafts]
            tokens = mx.concatenate([tokens, mx.array(padded, mx.uint32)], axis=1)
        output = self._runner.decode(batch, tokens, [sequence.media for sequence in rows])
        return DecodePass(rows, batch, inputs, drafts, output)

    def sample(self, decoding: DecodePass) -> PendingStep:
        """Launch a pass's draws. The device works on them until they are read."""
        rows, state = decoding.rows, self._runner.unread_state(decoding.batch)
        step = self._sampler.launch(
            rows, decoding.inputs, decoding.drafts, decoding.output.logits, state
        )
        for sequence in rows:
            sequence.advance(1)
        if self._drafter and step.width == 1:
            self._drafter.commit(decoding.batch, step.tokens)
        return step

    def read(self, step: PendingStep) -> list[list[Sampled]]:
        """Wait for a step's tokens, and take rejected draft tokens out of the caches."""
        results = step.read()
        if step.width > 1:
            batch, kept = self._caches.batches[step.rows[0].id], list(map(len, results))
            self._runner.accept(batch, kept)
            if self._drafter:
                last = [max(sampled[-1].token, 0) for sampled in results]
                self._drafter.commit(batch, mx.array(last), kept)
        for sequence, own, sampled in zip(step.rows, step.drafts, results, strict=True):
            sequence.drafted += len(own)
            if accepted := len(sampled) - 1:
                sequence.advance(accepted)
                sequence.accepted += accepted
                self._sampler.count_accepted(sequence, own[:accepted])
            if sequence.id not in self._sequences:
                self._sampler.forget(sequence)
        return results

    def _forget(self, sequence: Sequence) -> None:
        self._sampler.forget(sequence)
        self._sequences.pop(sequence.id, None)

    def _keys(self, sequence: Sequence, length: int) -> list[int]:
        return sequence.keys[:length] if self._caches_prefixes else []
