"""Samples one decode step of a batch: logits processors, grammar masks, draws and verification.

A step feeds each row its last token and then its draft tokens, of which a plain step has none, and
draws a token after each. A draft token is accepted only if it is the very token that was drawn in
its place, so speculative decoding changes no answer.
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

# A list of draft tokens for each row.
Drafts = list[list[int]]


@dataclass
class Sampled:
    """A token that a sequence has generated."""

    sequence: Sequence
    token: int
    score: Score | None = None


class PendingStep:
    """Draws that have been launched, and whose tokens have not been read."""

    def __init__(
        self,
        rows: list[Sequence],
        drafts: Drafts,
        unread_drafts: mx.array | None,
        width: int,
        tokens: mx.array,
        logits: mx.array,
        maxima: mx.array,
    ) -> None:
        """With `unread_drafts`, `drafts` only hold their places until the step is read."""
        self.rows, self.drafts, self.width, self.tokens = rows, drafts, width, tokens
        self._unread_drafts = unread_drafts
        self._owners = _owners(rows, drafts)
        self._scored = [at for at, owner in enumerate(self._owners) if owner.logprobs is not None]
        # The maxima are checked for NaN once they are read, which takes no kernels.
        self.arrays = [tokens, maxima]
        if self._scored:
            picked = mx.array(self._scored)
            widest = max(row.logprobs or 0 for row in rows)
            self.arrays += score(logits[picked], tokens[picked], widest)

    def read(self) -> list[list[Sampled]]:
        """Each row's accepted draft tokens and the one after them. The step's one wait."""
        tokens = cast(list[int], self.arrays[0].tolist())
        maxima = cast(list[list[float]], self.arrays[1].tolist())
        drawn = [
            Sampled(owner, token if math.isfinite(maximum) else NOT_A_NUMBER)
            for owner, token, (maximum,) in zip(self._owners, tokens, maxima, strict=True)
        ]
        for at, scored in zip(self._scored, read_scores(self.arrays[2:]), strict=True):
            wanted = scored.alternatives[: self._owners[at].logprobs]
            drawn[at].score = scored._replace(alternatives=wanted)
        if self.width == 1:
            return [[sampled] for sampled in drawn]
        remaining = iter(drawn)
        by_row = [list(itertools.islice(remaining, len(own) + 1)) for own in self.drafts]
        if self._unread_drafts is not None:
            self.drafts = _on_host(self.rows, self._unread_drafts)
        return list(map(_accepted, by_row, self.drafts))


class BatchSampler:
    """Samples steps, and keeps each sequence's sampling state on the device between them."""

    def __init__(self) -> None:
        self._processors: dict[Sequence, LogitsProcessor] = {}
        self._unread: dict[Sequence, PendingStep] = {}

    def last_tokens(self, rows: list[Sequence]) -> mx.array:
        """The token that each row decodes next, even if it has not been read yet."""
        if len(rows[0].tokens) > rows[0].computed:
            return mx.array([row.tokens[-1] for row in rows], mx.uint32)
        steps = [self._unread[row] for row in rows]
        if steps[0].rows == rows:
            return steps[0].tokens
        pairs = zip(steps, rows, strict=True)
        return mx.stack([step.tokens[step.rows.index(row)] for step, row in pairs])

    def launch(
        self,
        rows: list[Sequence],
        inputs: mx.array,
        proposed: Drafts | mx.array,
        logits: mx.array,
        state: list[mx.array],
    ) -> PendingStep:
        """Start drawing from logits [rows, width, vocabulary], and evaluating `state` beside."""
        unread = None
        if not isinstance(proposed, mx.array):
            drafts = _on_host(rows, proposed)
        elif any(row.grammar and row.grammar.binding for row in rows):
            # Masks need the drafts. They were launched first, so the pass runs while they are read.
            mx.async_eval(logits)
            drafts = _on_host(rows, proposed)
        else:
            drafts, unread = [[0] * proposed.shape[1]] * len(rows), proposed
        masks = list(map(_masks, rows, drafts))
        # A draft ends before the first token that its grammar forbids.
        drafts = [own[: len(along) - 1] for own, along in zip(drafts, masks, strict=True)]
        places = [(row, ahead) for row, along in enumerate(masks) for ahead in range(len(along))]
        width, logits = logits.shape[1], logits.flatten(0, 1)
        if len(places) < len(logits):
            logits = logits[mx.array([row * width + ahead for row, ahead in places])]

        # Masks come first, so that typical-p and XTC choose among what the grammar allows.
        processed = _restrict(logits, [masks[row][ahead] for row, ahead in places])
        processed = self._process_logits(
            rows, inputs, drafts if unread is None else unread, processed
        )
        draws = [draw_for(rows[row], ahead) for row, ahead in places]
        maxima = logits.max(axis=-1, keepdims=True)
        tokens = sample(processed, draws, maxima if processed is logits else None)
        step = PendingStep(rows, drafts, unread, width, tokens, logits, maxima)
        histories = [self._processors[row].tokens for row in rows if row in self._processors]
        mx.async_eval(step.arrays, state, histories)
        self._unread.update(dict.fromkeys(rows, step))
        return step

    def count_accepted(self, sequence: Sequence, drafts: list[int]) -> None:
        """Count accepted draft tokens in the penalties. Other tokens are counted as inputs."""
        if drafts and sequence in self._processors:
            self._processors[sequence].append(mx.array(drafts))

    def forget(self, sequence: Sequence) -> None:
        self._processors.pop(sequence, None)
        self._unread.pop(sequence, None)

    def _process_logits(
        self, rows: list[Sequence], inputs: mx.array, drafts: Drafts | mx.array, logits: mx.array
    ) -> mx.array:
        """Apply the logits processors of the rows that have one, after counting their inputs."""
        for row, sequence in enumerate(rows):
            if sequence in self._processors:
                self._processors[sequence].append(inputs[row])
            elif LogitsProcessor.wanted_by(sequence):
                self._processors[sequence] = LogitsProcessor(sequence, logits.shape[-1])
        if self._processors.keys().isdisjoint(rows):
            return logits
        parts, start = [], 0
        for row, sequence in enumerate(rows):
            own = drafts[row]
            part = logits[start : start + len(own) + 1]
            start += len(part)
            processor = self._processors.get(sequence)
            parts.append(processor.apply(part, own, sequence.launched) if processor else part)
        return mx.concatenate(parts)


def draw_for(sequence: Sequence, ahead: int = 0) -> Draw:
    """The draw of a sequence's next token, or of one further ahead."""
    return Draw(sequence.sampling, sequence.seed, sequence.launched + ahead)


def _on_host(rows: list[Sequence], proposed: Drafts | mx.array) -> Drafts:
    """Each row's drafts, up to the first that would end its reply."""
    drafts = cast(Drafts, proposed.tolist()) if isinstance(proposed, mx.array) else proposed
    return list(map(_before_end, rows, drafts))


def _before_end(sequence: Sequence, drafts: list[int]) -> list[int]:
    return list(itertools.takewhile(lambda token: token not in sequence.end_tokens, drafts))


def _owners(rows: list[Sequence], drafts: Drafts) -> list[Sequence]:
    """The sequence that each draw of a step is for."""
    if not any(drafts):
        return rows
    return [row for row, own in zip(rows, drafts, strict=True) for _ in range(len(own) + 1)]


def _masks(sequence: Sequence, drafts: list[int]) -> list[bytes | None]:
    """The grammar mask for each of a row's draws."""
    if sequence.grammar is None:
        return [None] * (len(drafts) + 1)
    return sequence.grammar.masks_along(drafts) if drafts else [sequence.grammar.mask]


def _accepted(drawn: list[Sampled], drafts: list[int]) -> list[Sampled]:
    """The draws up to the first that is not its draft. Later ones followed a rejected token."""
    right = (sampled.token == draft for sampled, draft in zip(drawn, drafts, strict=False))
    return drawn[: 1 + sum(itertools.takewhile(bool, right))]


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
