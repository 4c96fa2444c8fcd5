"""Draws one token for each row of a batch, each by its own settings, without reading the device.

A draw is a race: each weight is divided by exponential noise, and the largest wins. The noise is
keyed by the sequence's seed and the token's position. So a draw depends on no neighbour, on no
earlier draw and on no draft, and rounding changes it only in a near-tie.

The vocabulary is never sorted. It is laid out as a grid, in which a race among the columns' sums
and then one within the winner take a few hundred random numbers, and not one for each token.
"""

import math
from typing import NamedTuple

import mlx.core as mx

from mlxserve.core.request import Sampling

# Dividing by less than this overflows, and the draw would be greedy anyway.
_MIN_TEMPERATURE = 1e-5
_LINES = 256
# Top-k looks at the best of each group of this many tokens first.
_GROUP = 32
# The chance that top-p lets a token from outside pass. Float32 sums are no more exact than this.
_TOLERATED = 1e-6
_JUST_UNDER = 1 - 1e-6


class Draw(NamedTuple):
    sampling: Sampling
    seed: int
    position: int


def sample(logits: mx.array, draws: list[Draw]) -> mx.array:
    rows = [row for row, each in enumerate(draws) if not _is_greedy(each.sampling)]
    if len(rows) == len(draws):
        return _draw(logits, draws)
    tokens = mx.argmax(logits, axis=-1)
    if rows:
        picked = mx.array(rows)
        tokens[picked] = _draw(logits[picked], [draws[row] for row in rows])
    return tokens


def _is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _MIN_TEMPERATURE or sampling.top_k == 1 or sampling.top_p == 0


def _draw(logits: mx.array, draws: list[Draw]) -> mx.array:
    """Top-p is by rejection: a token stands if less than p of the weight is on likelier ones.

    If not, the next is drawn among those alone. Every row takes as many rounds as the most
    demanding, since stopping early would mean reading the device.
    """
    settings, size = [each.sampling for each in draws], logits.shape[1]
    weights = _weights(logits, settings)
    shares = [math.inf if _has_top_k(s, size) or s.top_p == 1 else s.top_p for s in settings]
    rounds = _rounds(min(*shares, 1))
    allowed = weights.sum(axis=-1) * mx.array(shares)
    if (floor := _floor(weights, settings)) is not None:
        weights = _above(weights, floor * _JUST_UNDER)

    grid = weights.reshape(len(draws), _LINES, -1)
    columns = grid.shape[2]
    noise = _noise(draws, rounds, _LINES + columns)
    tokens = mx.array(0)
    for number in range(rounds):
        sums = grid.sum(axis=1)
        column = mx.argmax(sums / noise[:, number, _LINES:], axis=-1)
        within = mx.take_along_axis(grid, column[:, None, None], axis=2)[:, :, 0]
        line = mx.argmax(within / noise[:, number, :_LINES], axis=-1)
        drawn = line * columns + column
        tokens = mx.where(sums.sum(axis=-1) >= allowed, drawn, tokens) if number else drawn
        grid = _above(grid, mx.take_along_axis(within, line[:, None], axis=1)[:, :, None])
    # Only weights that are not numbers can choose the padding.
    return mx.minimum(tokens, size - 1)


def _weights(logits: mx.array, settings: list[Sampling]) -> mx.array:
    """The likeliest token has 1. Zeros fill the grid."""
    logits = logits.astype(mx.float32)
    scale = _column([math.log2(math.e) / each.temperature for each in settings])
    # On a CPU, MLX's `power` takes less than half the time of its `exp`.
    weights = mx.power(2.0, (logits - logits.max(axis=-1, keepdims=True)) * scale)
    missing = -weights.shape[1] % _LINES
    return mx.pad(weights, [(0, 0), (0, missing)]) if missing else weights


def _above(weights: mx.array, floor: mx.array) -> mx.array:
    return weights * mx.sign(mx.maximum(weights - floor, 0))


def _rounds(top_p: float) -> int:
    """Whatever the weights, the number of rejections is at most Poisson with the mean ln(1/p)."""
    mean = -math.log(max(top_p, _TOLERATED))
    term = covered = math.exp(-mean)
    rounds = 1
    while 1 - covered > _TOLERATED:
        term *= mean / rounds
        covered += term
        rounds += 1
    return rounds


def _noise(draws: list[Draw], rounds: int, count: int) -> mx.array:
    # Odd multipliers spread the positions and rounds, so that nearby seeds share no keys.
    keys = [
        divmod((seed + at * 0x9E3779B97F4A7C15 + number * 0xD1B54A32D192ED03) % 2**64, 2**32)
        for _, seed, at in draws
        for number in range(rounds)
    ]
    uniform = mx.vmap(lambda key: mx.random.uniform(1e-12, 1, (count,), key=key))
    return -mx.log(uniform(mx.array(keys, mx.uint32))).reshape(len(draws), rounds, count)


def _has_top_k(sampling: Sampling, size: int) -> bool:
    return 0 < sampling.top_k < size


def _floor(weights: mx.array, settings: list[Sampling]) -> mx.array | None:
    """Each row's lowest weight that min-p allows, and top-k with the top-p that follows it."""
    ranked = [row for row, each in enumerate(settings) if _has_top_k(each, weights.shape[1])]
    if not ranked and not any(each.min_p for each in settings):
        return None
    floor = _column([float(each.min_p) for each in settings])
    if ranked:
        picked = mx.array(ranked)
        own = weights if len(ranked) == len(settings) else weights[picked]
        floor[picked] = mx.maximum(floor[picked], _rank_floor(own, [settings[n] for n in ranked]))
    return floor


def _rank_floor(weights: mx.array, settings: list[Sampling]) -> mx.array:
    counts = [each.top_k for each in settings]
    best = mx.sort(largest(weights, max(counts))[1], axis=-1)[:, ::-1]
    best = best * (mx.arange(max(counts)) < _column(counts))
    above = mx.cumsum(best, axis=-1, inclusive=False) / best.sum(axis=-1, keepdims=True)
    # Rounding can carry the sum to 1 early, which must not cut a row that has no top-p.
    limits = _column([each.top_p if each.top_p < 1 else math.inf for each in settings])
    kept = ((best > 0) & (above < limits)).sum(axis=-1, keepdims=True)
    return mx.take_along_axis(best, mx.maximum(kept - 1, 0), axis=-1)


def largest(values: mx.array, count: int) -> tuple[mx.array, mx.array]:
    """The indexes and values of each row's largest, in no order.

    On Metal a partition is a sort. The largest all lie in the groups with the largest maxima, so
    only those maxima and those groups are partitioned.
    """
    rows, size = values.shape
    groups = -(-size // _GROUP)
    if count >= groups:
        indexes = mx.argpartition(-values, count - 1, axis=-1)[:, :count]
        return indexes, mx.take_along_axis(values, indexes, axis=-1)
    if missing := -size % _GROUP:
        values = mx.pad(values, [(0, 0), (0, missing)], constant_values=-math.inf)
    maxima = values.reshape(rows, _GROUP, groups).max(axis=1)
    best = mx.argpartition(-maxima, count - 1, axis=-1)[:, :count]
    members = (best[:, :, None] + mx.arange(_GROUP, dtype=mx.uint32) * groups).reshape(rows, -1)
    candidates = mx.take_along_axis(values, members, axis=-1)
    picked = mx.argpartition(-candidates, count - 1, axis=-1)[:, :count]
    return mx.take_along_axis(members, picked, -1), mx.take_along_axis(candidates, picked, -1)


def _column(values: list[float] | list[int]) -> mx.array:
    return mx.array(values)[:, None]
