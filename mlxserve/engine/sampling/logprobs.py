"""Log-probabilities of chosen tokens, with their ranks and the likeliest alternatives."""

from typing import Any

import mlx.core as mx

from mlxserve.engine.sampling.sampler import largest
from mlxserve.engine.sequence import Score


def score(logits: mx.array, tokens: mx.array, alternatives: int) -> list[mx.array]:
    """Lazy ranks, ids and log-probabilities: each token's, then the likeliest ones' in no order."""
    logits = logits.astype(mx.float32)
    ids = tokens[:, None]
    if alternatives:
        best = mx.minimum(largest(logits, alternatives)[0], logits.shape[1] - 1)
        ids = mx.concatenate([ids, best], axis=-1)
    picked = mx.take_along_axis(logits, ids, axis=-1)
    ranks = (logits > picked[:, :1]).sum(axis=-1) + 1
    return [ranks, ids, picked - mx.logsumexp(logits, axis=-1, keepdims=True)]


def read_scores(arrays: list[mx.array]) -> list[Score]:
    """Read what `score` returned from the device."""
    columns: list[Any] = [array.tolist() for array in arrays]
    scores = []
    for rank, ids, values in zip(*columns, strict=True):
        alternatives = zip(ids[1:], values[1:], strict=True)
        scores.append(Score(values[0], rank, sorted(alternatives, key=lambda pair: -pair[1])))
    return scores
