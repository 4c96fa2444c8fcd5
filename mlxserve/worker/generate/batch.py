"""Sequences that share a cache and take their steps together.

A step feeds each row its last token and then its drafts, and draws a token after each. A draft
stands only if it is the very token that was drawn in its place, so drafts change no answer.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, cast

import mlx.core as mx
import numpy as np

from mlxserve.worker.generate.kv_cache.cache import Cache
from mlxserve.worker.generate.pending import PendingStep, Sampled, read_scores, score
from mlxserve.worker.generate.sampling.penalties import Penalties
from mlxserve.worker.generate.sampling.sampler import Draw, sample
from mlxserve.worker.generate.sequence import Sequence

# A list of tokens for each row.
Drafts = list[list[int]]


@dataclass(eq=False)
class Batch:
    sequences: list[Sequence]
    cache: Cache
    # The token that each row decodes next. It stays on the device from one step to the next.
    inputs: mx.array
    penalties: dict[Sequence, Penalties] = field(default_factory=dict)
    # A row failed here. What it left may not be numbers, which no mask would hide from the next.
    tainted: bool = False

    @classmethod
    def of(cls, sequence: Sequence, cache: Cache) -> Self:
        return cls([sequence], cache, mx.array(sequence.tokens[-1:], mx.uint32))

    @classmethod
    def gather(cls, cache: Any, seats: list[tuple["Batch", int]]) -> Self:
        """A batch of these rows of others. The cache may be one of theirs, or a new one."""
        cache.gather([(batch.cache, row) for batch, row in seats])
        inputs = mx.stack([batch.inputs[row] for batch, row in seats])
        owners = {batch.sequences[row]: batch for batch, row in seats}
        known = {each: own.penalties[each] for each, own in owners.items() if each in own.penalties}
        return cls(list(owners), cache, inputs, known)

    @property
    def guided(self) -> bool:
        return any(each.guide and each.guide.binding for each in self.sequences)

    def prefill(self, count: int) -> None:
        (sequence,) = self.sequences
        start = sequence.computed
        self.cache.reserve(sequence.to_prefill + 1)
        tokens, first = mx.array([sequence.tokens[start : start + count]]), sequence.next_to_score
        if sequence.prompt_scoring and first and first <= start + count:
            logits = self.cache.forward(tokens, [sequence.media])[0, first - start - 1 :]
            following = mx.array(sequence.tokens[first : start + count + 1], mx.uint32)
            scores = score(logits, following, sequence.prompt_scoring.alternatives)
            mx.eval(scores, self.cache.arrays())
            sequence.prompt_scores += read_scores(scores)
        else:
            self.cache.fill(tokens, [sequence.media])
        sequence.advance(count)

    def forward(self) -> mx.array:
        media = [sequence.media for sequence in self.sequences]
        return self.cache.forward(self.inputs[:, None], media)[:, -1]

    def launch(self, logits: mx.array) -> PendingStep:
        masks = [[each.guide.mask if each.guide else None] for each in self.sequences]
        flight, self.inputs = self._draw(logits, [[]] * len(masks), masks)
        for sequence in self.sequences:
            sequence.advance(1)
        return flight

    def verify(self, drafts: Drafts, width: int) -> list[Sampled]:
        """A whole step, read at once: only then is it known how far each row has come."""
        cache = cast(Any, self.cache)
        padded = mx.array([each + [0] * (width - 1 - len(each)) for each in drafts], mx.uint32)
        tokens = mx.concatenate([self.inputs[:, None], padded], axis=1)
        media = [sequence.media for sequence in self.sequences]
        cache.mark(width)
        logits = cache.forward(tokens, media)
        if self.guided:
            mx.async_eval(logits)
        masks: list[list[bytes | None]] = [
            each.guide.masks_along(own) if each.guide else [None] * (len(own) + 1)
            for each, own in zip(self.sequences, drafts, strict=True)
        ]
        allowed = [own[: len(along) - 1] for own, along in zip(drafts, masks, strict=True)]
        places = [row * width + at for row, along in enumerate(masks) for at in range(len(along))]
        logits = logits.flatten(0, 1)
        logits = logits[mx.array(places)] if len(places) < len(logits) else logits
        results = iter(self._draw(logits, allowed, masks)[0].read())

        rows = [_standing(list(itertools.islice(results, len(own) + 1)), own) for own in allowed]
        cache.rewind([len(row) for row in rows], tokens, media)
        self.inputs = mx.array([max(row[-1].token, 0) for row in rows], mx.uint32)
        for sequence, row, own in zip(self.sequences, rows, drafts, strict=True):
            sequence.advance(len(row))
            sequence.drafted += len(own)
            sequence.accepted += len(row) - 1
            if sequence in self.penalties and len(row) > 1:
                self.penalties[sequence].count(mx.array(own[: len(row) - 1]))
        return [each for row in rows for each in row]

    def _draw(
        self, logits: mx.array, drafts: Drafts, masks: list[list[bytes | None]]
    ) -> tuple[PendingStep, mx.array]:
        """`logits` has a row for each mask."""
        owners, draws = [], []
        for sequence, along in zip(self.sequences, masks, strict=True):
            for ahead in range(len(along)):
                owners.append(sequence)
                draws.append(Draw(sequence.sampling, sequence.seed, sequence.launched + ahead))
        flat = [mask for along in masks for mask in along]
        tokens = sample(_restrict(self._penalise(logits, drafts), flat), draws)
        flight = PendingStep(owners, tokens, logits)
        counts = [each.counts for each in self.penalties.values()]
        mx.async_eval(flight.arrays, self.cache.arrays(), counts)
        return flight, tokens

    def _penalise(self, logits: mx.array, drafts: Drafts) -> mx.array:
        for row, sequence in enumerate(self.sequences):
            if sequence in self.penalties:
                self.penalties[sequence].count(self.inputs[row])
            elif Penalties.wanted_by(sequence):
                self.penalties[sequence] = Penalties(sequence, logits.shape[-1])
        if not self.penalties:
            return logits
        parts, start = [], 0
        for sequence, own in zip(self.sequences, drafts, strict=True):
            part = logits[start : start + len(own) + 1]
            start += len(part)
            penalties = self.penalties.get(sequence)
            parts.append(penalties.apply(part, own, sequence.launched) if penalties else part)
        return mx.concatenate(parts)


def regroup(
    group: list[Sequence], batches: dict[Sequence, Batch], new_cache: Callable[[], Cache]
) -> Batch:
    """One batch of these. It takes over the largest cache whose rows are all among them or gone."""
    members = set(group)
    counts = Counter(batches[each] for each in group)
    hosts = [
        batch
        for batch, _ in counts.most_common()
        if not batch.tainted
        and all(each in members or batches.get(each) is not batch for each in batch.sequences)
    ]
    seated = hosts[0].sequences[: len(group)] if hosts else []
    others = (each for each in group if each not in seated)
    order = [each if each in members else next(others) for each in seated] + list(others)
    seats = [(batches[each], batches[each].sequences.index(each)) for each in order]
    return Batch.gather(hosts[0].cache if hosts else new_cache(), seats)


def _standing(drawn: list[Sampled], drafts: list[int]) -> list[Sampled]:
    """Up to the first that is not its draft. Those after it followed a wrong guess."""
    right = (each.token == draft for each, draft in zip(drawn, drafts, strict=False))
    return drawn[: 1 + sum(itertools.takewhile(bool, right))]


def _restrict(logits: mx.array, masks: list[bytes | None]) -> mx.array:
    if not any(masks):
        return logits
    allowed = np.ones(logits.shape, np.bool_)
    for row, mask in enumerate(masks):
        if mask:
            bits = np.frombuffer(mask, np.uint8)
            allowed[row] = np.unpackbits(bits, count=logits.shape[1], bitorder="little")
    return mx.where(mx.array(allowed), logits, -mx.inf)  # type: ignore[arg-type]
