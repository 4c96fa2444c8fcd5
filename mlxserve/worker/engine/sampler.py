"""Draws one token for each row of a batch, each by its own settings, without reading the device.

A draw is the argmax of the logits plus Gumbel noise, keyed by the sequence's seed and the token's
position. So it depends on no neighbour and on no earlier draw, and rounding changes it only in a
near-tie.
"""

import math

import mlx.core as mx

from mlxserve.core.request import Sampling
from mlxserve.worker.engine.sequence import Sequence

# Dividing by less than this overflows, and the draw would be greedy anyway.
_MIN_TEMPERATURE = 1e-5


def sample(logits: mx.array, sequences: list[Sequence]) -> mx.array:
    rows = [row for row, each in enumerate(sequences) if not _is_greedy(each.sampling)]
    if len(rows) == len(sequences):
        return _draw(logits, sequences)
    tokens = mx.argmax(logits, axis=-1)
    if rows:
        picked = mx.array(rows)
        tokens[picked] = _draw(logits[picked], [sequences[row] for row in rows])
    return tokens


def _is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _MIN_TEMPERATURE or sampling.top_k == 1


def _draw(logits: mx.array, sequences: list[Sequence]) -> mx.array:
    settings = [each.sampling for each in sequences]
    scores = logits.astype(mx.float32) / _column([each.temperature for each in settings])
    floor = _floor(scores, settings)
    keys = mx.array([_key(each.seed, each.launched) for each in sequences], mx.uint32)
    noise = mx.vmap(lambda key: mx.random.gumbel(scores.shape[1:], key=key))(keys)
    noisy = scores + noise
    return mx.argmax(noisy if floor is None else mx.where(scores < floor, -mx.inf, noisy), axis=-1)


def _key(seed: int, position: int) -> tuple[int, int]:
    # An odd multiplier spreads the positions, so that nearby seeds share no keys.
    return divmod((seed + position * 0x9E3779B97F4A7C15) % 2**64, 2**32)


def _floor(scores: mx.array, settings: list[Sampling]) -> mx.array | None:
    """Each row's lowest score that top-k, then top-p, then min-p allow."""
    size = scores.shape[1]
    counts = [each.top_k if 0 < each.top_k < size else size for each in settings]
    ranked = [row for row, each in enumerate(settings) if counts[row] < size or each.top_p < 1]
    if not ranked and not any(each.min_p for each in settings):
        return None

    drops = [math.log(each.min_p) if each.min_p else -math.inf for each in settings]
    floor = scores.max(axis=-1, keepdims=True) + _column(drops)
    if ranked:
        picked = mx.array(ranked)
        cut = _rank_floor(
            scores[picked], [counts[row] for row in ranked], [settings[row].top_p for row in ranked]
        )
        floor[picked] = mx.maximum(floor[picked], cut)
    return floor


def _rank_floor(scores: mx.array, counts: list[int], top_ps: list[float]) -> mx.array:
    widest = max(counts)
    best = mx.topk(scores, widest, axis=-1) if widest < scores.shape[1] else scores
    best = mx.sort(best, axis=-1)[:, ::-1]
    allowed = mx.arange(widest) < _column(counts)
    mass_above = mx.cumsum(
        mx.softmax(mx.where(allowed, best, -mx.inf), axis=-1), -1, inclusive=False
    )
    # Rounding can carry the sum to 1 early, which must not cut a row that has no top-p.
    limits = _column([top_p if top_p < 1 else math.inf for top_p in top_ps])
    kept = (allowed & (mass_above < limits)).sum(axis=-1, keepdims=True)
    return mx.take_along_axis(best, mx.maximum(kept - 1, 0), axis=-1)


def _column(values: list[float] | list[int]) -> mx.array:
    return mx.array(values)[:, None]
