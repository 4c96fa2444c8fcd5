"""Samples one pass: logits processors, grammar masks, draws and verification.

A row is fed its last token and then its draft tokens, of which a plain step has none, and a token
is drawn after each. A draft token is accepted only if it is the very token that was drawn in its
place, so speculative decoding changes no answer.
"""

import itertools
import math
from dataclasses import dataclass
from typing import cast

import mlx.core as mx
import numpy as np

from mlxserve.engine.sampling.logprobs import read_scores, score
from mlxserve.engine.sampling.processor import LogitsProcessor
from mlxserve.engine.sampling.sampler import Draw, sample
from mlxserve.engine.sequence import Score, Sequence

# Read back in the place of a token.
NOT_A_NUMBER = -1

# The draft tokens of each row that samples in a pass.
Drafts = list[list[int]]


@dataclass
class Sampled:
    """A token that a sequence has generated."""

    sequence: Sequence
    token: int
    score: Score | None = None


class PendingStep:
    """Draws whose tokens have not been read."""

    def __init__(
        self,
        rows: list[Sequence],
        drafts: Drafts,
        tokens: mx.array,
        logits: mx.array,
        maxima: mx.array,
    ) -> None:
        self.rows = rows
        self.drafts = drafts
        self.tokens = tokens
        self._num_draws = [len(row_drafts) + 1 for row_drafts in drafts]
        # The sequence that each draw is for.
        self._owners = []
        for sequence, count in zip(rows, self._num_draws, strict=True):
            self._owners += [sequence] * count
        self._scored = [at for at, owner in enumerate(self._owners) if owner.logprobs is not None]
        # The maxima are checked for NaN once they are read, which takes no kernels.
        self.arrays = [tokens, maxima]
        if self._scored:
            picked = mx.array(self._scored)
            widest = max(row.logprobs or 0 for row in rows)
            self.arrays += score(logits[picked], tokens[picked], widest)

    def first_token(self, sequence: Sequence) -> mx.array:
        """A row's first draw, as a lazy array of one."""
        at = self._owners.index(sequence)
        return self.tokens[at : at + 1]

    def read(self) -> list[list[Sampled]]:
        """Each row's accepted draft tokens and the one after them. This waits for the device."""
        tokens = cast(list[int], self.arrays[0].tolist())
        maxima = cast(list[list[float]], self.arrays[1].tolist())
        drawn = [
            Sampled(owner, token if math.isfinite(maximum) else NOT_A_NUMBER)
            for owner, token, (maximum,) in zip(self._owners, tokens, maxima, strict=True)
        ]
        for at, scored in zip(self._scored, read_scores(self.arrays[2:]), strict=True):
            wanted = scored.alternatives[: self._owners[at].logprobs]
            drawn[at].score = scored._replace(alternatives=wanted)
        remaining = iter(drawn)
        by_row = [list(itertools.islice(remaining, count)) for count in self._num_draws]
        return list(map(_accepted, by_row, self.drafts))


class BatchSampler:
    """Samples steps, and keeps each sequence's sampling state on the device between them."""

    def __init__(self) -> None:
        self._processors: dict[Sequence, LogitsProcessor] = {}
        self._unread: dict[Sequence, PendingStep] = {}

    def last_tokens(self, rows: list[Sequence]) -> mx.array:
        """The token that each row decodes next, even if it has not been read yet."""
        if not any(row.has_unread_token for row in rows):
            return mx.array([row.tokens[-1] for row in rows], mx.uint32)
        step = self._unread.get(rows[0])
        if step and step.rows == rows:
            return step.tokens
        return mx.concatenate([self._last_token(row) for row in rows])

    def draw(
        self,
        rows: list[Sequence],
        inputs: mx.array,
        drafts: Drafts,
        logits: mx.array,
        num_logits: list[int],
    ) -> PendingStep:
        """Build the draws from logits [tokens, vocabulary], of which each row has so many.

        `inputs` are the last tokens of the rows that have sampled before, which come first.
        """
        masks, draws = [], []
        places: list[int] = []
        first = 0
        for row, sequence in enumerate(rows):
            row_masks = _masks(sequence, drafts[row])
            # A draft ends before the first token that its grammar forbids.
            drafts[row] = drafts[row][: len(row_masks) - 1]
            masks += row_masks
            draws += [draw_for(sequence, ahead) for ahead in range(len(row_masks))]
            places += range(first, first + len(row_masks))
            first += num_logits[row]
        if len(places) < len(logits):
            logits = logits[mx.array(places)]

        # Masks come first, so that typical-p and XTC choose among what the grammar allows.
        processed = self._process_logits(rows, inputs, drafts, _restrict(logits, masks))
        maxima = logits.max(axis=-1, keepdims=True)
        tokens = sample(processed, draws, maxima if processed is logits else None)
        step = PendingStep(rows, drafts, tokens, logits, maxima)
        self._unread.update(dict.fromkeys(rows, step))
        return step

    def histories(self, rows: list[Sequence]) -> list[mx.array]:
        """What must be evaluated beside these rows' draws, or it would pile up as a lazy graph."""
        return [self._processors[row].tokens for row in rows if row in self._processors]

    def count_accepted(self, sequence: Sequence, drafts: list[int]) -> None:
        """Count accepted draft tokens in the penalties. Other tokens are counted as inputs."""
        if drafts and sequence in self._processors:
            self._processors[sequence].append(mx.array(drafts))

    def forget(self, sequence: Sequence) -> None:
        self._processors.pop(sequence, None)
        self._unread.pop(sequence, None)

    def _last_token(self, sequence: Sequence) -> mx.array:
        if sequence.has_unread_token:
            return self._unread[sequence].first_token(sequence)
        return mx.array(sequence.tokens[-1:], mx.uint32)

    def _process_logits(
        self, rows: list[Sequence], inputs: mx.array, drafts: Drafts, logits: mx.array
    ) -> mx.array:
        """Apply the logits processors of the rows that have one, after counting their inputs."""
        for row, sequence in enumerate(rows):
            if sequence in self._processors:
                self._processors[sequence].append(inputs[row])
            elif LogitsProcessor.wanted_by(sequence):
                self._processors[sequence] = LogitsProcessor(sequence, logits.shape[-1])
        if self._processors.keys().isdisjoint(rows):
            return logits
        parts = []
        start = 0
        for row, sequence in enumerate(rows):
            row_drafts = drafts[row]
            part = logits[start : start + len(row_drafts) + 1]
            start += len(part)
            processor = self._processors.get(sequence)
            if processor:
                part = processor.apply(part, row_drafts, sequence.num_sampled)
            parts.append(part)
        return mx.concatenate(parts)


def draw_for(sequence: Sequence, ahead: int = 0) -> Draw:
    """The draw of a sequence's next token, or of one further ahead."""
    return Draw(sequence.sampling, sequence.seed, sequence.num_sampled + ahead)


def before_end(sequence: Sequence, drafts: list[int]) -> list[int]:
    """Draft tokens, up to the first that would end the reply."""
    return list(itertools.takewhile(lambda token: token not in sequence.end_tokens, drafts))


def _masks(sequence: Sequence, drafts: list[int]) -> list[bytes | None]:
    """The grammar mask for each of a row's draws."""
    if sequence.grammar is None:
        return [None] * (len(drafts) + 1)
    if not drafts:
        return [sequence.grammar.mask]
    return sequence.grammar.masks_along(drafts)


def _accepted(drawn: list[Sampled], drafts: list[int]) -> list[Sampled]:
    """The draws up to the first that is not its draft. Later ones followed a rejected token."""
    for sampled in drawn:
        # Attention can spread a NaN to the row's earlier tokens, so none of them can be trusted.
        if sampled.token == NOT_A_NUMBER:
            return [sampled]
    num_accepted = 0
    while num_accepted < len(drafts) and drawn[num_accepted].token == drafts[num_accepted]:
        num_accepted += 1
    return drawn[: num_accepted + 1]


def _restrict(logits: mx.array, masks: list[bytes | None]) -> mx.array:
    """Apply grammar masks, of a bit for each token."""
    if not any(masks):
        return logits
    allowed = np.ones(logits.shape, np.bool_)
    for row, mask in enumerate(masks):
        if mask:
            bits = np.frombuffer(mask, np.uint8)
            allowed[row] = np.unpackbits(bits, count=logits.shape[1], bitorder="little")
    return mx.where(mx.array(allowed), logits, -mx.inf)  # type: ignore[arg-type]
