"""Draws that have been launched, and whose tokens have not been read."""

from dataclasses import dataclass
from typing import Any, cast

import mlx.core as mx

from mlxserve.worker.generate.sampling.sampler import largest
from mlxserve.worker.generate.sequence import Score, Sequence

# Read back in the place of a token.
NOT_A_NUMBER = -1


@dataclass
class Sampled:
    sequence: Sequence
    token: int
    score: Score | None = None


class PendingStep:
    """`sequences` has an item for each draw, so one with drafts is in it more than once."""

    def __init__(self, sequences: list[Sequence], tokens: mx.array, logits: mx.array) -> None:
        self.sequences = sequences
        self._scored = [row for row, each in enumerate(sequences) if each.logprobs is not None]
        sound = mx.isfinite(logits.max(axis=-1))
        self.arrays = [mx.where(sound, tokens.astype(mx.int32), NOT_A_NUMBER)]
        if self._scored:
            picked = mx.array(self._scored)
            widest = max(each.logprobs or 0 for each in sequences)
            self.arrays += score(logits[picked], tokens[picked], widest)

    def read(self) -> list[Sampled]:
        """The step's one wait for the device."""
        tokens = cast(list[int], self.arrays[0].tolist())
        results = [Sampled(*pair) for pair in zip(self.sequences, tokens, strict=True)]
        for row, each in zip(self._scored, read_scores(self.arrays[1:]), strict=True):
            wanted = each.alternatives[: self.sequences[row].logprobs]
            results[row].score = each._replace(alternatives=wanted)
        return results


def score(logits: mx.array, tokens: mx.array, alternatives: int) -> list[mx.array]:
    """Ranks; then ids and log-probabilities: the token's, and the likeliest ones' in no order."""
    logits = logits.astype(mx.float32)
    ids = tokens[:, None]
    if alternatives:
        best = mx.minimum(largest(logits, alternatives)[0], logits.shape[1] - 1)
        ids = mx.concatenate([ids, best], axis=-1)
    picked = mx.take_along_axis(logits, ids, axis=-1)
    ranks = (logits > picked[:, :1]).sum(axis=-1) + 1
    return [ranks, ids, picked - mx.logsumexp(logits, axis=-1, keepdims=True)]


def read_scores(arrays: list[mx.array]) -> list[Score]:
    columns: list[Any] = [array.tolist() for array in arrays]
    return [
        Score(values[0], rank, sorted(zip(ids[1:], values[1:], strict=True), key=lambda p: -p[1]))
        for rank, ids, values in zip(*columns, strict=True)
    ]
