"""Draws that have been launched, and whose tokens have not been read."""

from dataclasses import dataclass, field
from typing import cast

import mlx.core as mx

from mlxserve.worker.engine.sampler import largest
from mlxserve.worker.engine.sequence import Sequence

# Read back in the place of a token.
NOT_A_NUMBER = -1


@dataclass
class Sampled:
    sequence: Sequence
    token: int
    logprob: float | None = None
    alternatives: list[tuple[int, float]] = field(default_factory=list)


class Flight:
    """`sequences` has an item for each draw, so one with drafts is in it more than once."""

    def __init__(self, sequences: list[Sequence], tokens: mx.array, logits: mx.array) -> None:
        self.sequences = sequences
        self._scored = [row for row, each in enumerate(sequences) if each.logprobs is not None]
        sound = mx.isfinite(logits.max(axis=-1))
        self.arrays = [mx.where(sound, tokens.astype(mx.int32), NOT_A_NUMBER)]
        if self._scored:
            picked = mx.array(self._scored)
            widest = max(each.logprobs or 0 for each in sequences)
            self.arrays += _score(logits[picked], tokens[picked], widest)

    def read(self) -> list[Sampled]:
        """The step's one wait for the device."""
        tokens, *scores = (cast(list, array.tolist()) for array in self.arrays)  # type: ignore[type-arg]
        results = [Sampled(*pair) for pair in zip(self.sequences, tokens, strict=True)]
        for row, ids, values in zip(self._scored, *scores, strict=True):
            result = results[row]
            result.logprob = values[0]
            best = sorted(zip(ids[1:], values[1:], strict=True), key=lambda pair: -pair[1])
            result.alternatives = best[: result.sequence.logprobs]
        return results


def _score(logits: mx.array, tokens: mx.array, alternatives: int) -> list[mx.array]:
    """Ids and log-probabilities: the chosen token's, then the likeliest ones' in no order."""
    logits = logits.astype(mx.float32)
    ids = tokens[:, None]
    if alternatives:
        best = mx.minimum(largest(logits, alternatives)[0], logits.shape[1] - 1)
        ids = mx.concatenate([ids, best], axis=-1)
    total = mx.logsumexp(logits, axis=-1, keepdims=True)
    return [ids, mx.take_along_axis(logits, ids, axis=-1) - total]
