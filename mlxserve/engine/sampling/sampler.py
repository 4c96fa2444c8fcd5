"""The sampler: draws a token for each row of a batch by its own settings, with no device sync.

A draw is an exponential race, which is the Gumbel-max trick: each weight is divided by exponential
noise, and the largest wins. The noise is keyed by the sequence's seed and the token's position. So
a draw depends on no other row, earlier draw or draft, and rounding changes it only in a near-tie.

The vocabulary is never sorted. It is laid out as a grid, in which a race among the columns' sums
and then one within the winner take a few hundred random numbers, and not one for each token.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

import mlx.core as mx

from mlxserve.protocol.request import Sampling

P = ParamSpec("P")
T = TypeVar("T")

# Dividing by less than this overflows, and the draw would be greedy anyway.
_MIN_TEMPERATURE = 1e-5
_LINES = 256
# Top-k looks at the best of each group of this many tokens first.
_GROUP = 32
# The chance that top-p lets a token from outside pass. Float32 sums are no more exact than this.
_TOLERATED = 1e-6
_JUST_UNDER = 1 - 1e-6


class Draw(NamedTuple):
    """What decides one token, besides its logits."""

    sampling: Sampling
    seed: int
    position: int


def sample(logits: mx.array, draws: list[Draw], maxima: mx.array | None = None) -> mx.array:
    """A lazy token for each row. Pass the rows' maxima, as [rows, 1], if they are at hand."""
    rows = [row for row, draw in enumerate(draws) if not _is_greedy(draw.sampling)]
    if len(rows) == len(draws):
        return _draw(logits, draws, maxima)
    tokens = mx.argmax(logits, axis=-1)
    if rows:
        picked = mx.array(rows)
        tokens[picked] = _draw(logits[picked], [draws[row] for row in rows], None)
    return tokens


def compiles() -> bool:
    """Whether the sampler's elementwise operations are fused by `mx.compile`: only on a GPU.

    A CPU has no kernel launches to save. There MLX would also stall the batch to run a C++ compiler
    for each fused kernel, once for a single row and again for several.
    """
    return mx.default_device().type == mx.gpu


def _fused(shapeless: bool = True) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Compile a function where that pays. A shapeless one is traced once for all batch sizes."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        compiled: Callable[P, T] = mx.compile(function, shapeless=shapeless)

        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if compiles():
                return compiled(*args, **kwargs)
            return function(*args, **kwargs)

        return call

    return decorate


def _is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _MIN_TEMPERATURE or sampling.top_k == 1 or sampling.top_p == 0


def _draw(logits: mx.array, draws: list[Draw], maxima: mx.array | None) -> mx.array:
    """Draw the tokens of rows that are not greedy.

    Top-p is by rejection: a token stands if less than p of the weight is on likelier ones. If not,
    the next is drawn among those alone. Every row takes as many rounds as the most demanding, since
    stopping early would mean reading the device.
    """
    settings, size = [draw.sampling for draw in draws], logits.shape[1]
    if maxima is None:
        maxima = logits.max(axis=-1, keepdims=True)
    scales = _column([math.log2(math.e) / sampling.temperature for sampling in settings])
    weights = _weights(logits, maxima, scales)
    missing = -size % _LINES
    if missing:
        weights = mx.pad(weights, [(0, 0), (0, missing)])
    # From here on arrays are [rows, lines, columns], and reductions keep their axes.
    grid = weights.reshape(len(draws), _LINES, -1)
    columns = grid.shape[2]
    sums = grid.sum(axis=1, keepdims=True)
    total = sums.sum(axis=2, keepdims=True)
    floor = _floor(weights, settings)
    if floor is not None:
        grid = _above(grid, floor[:, :, None] * _JUST_UNDER)
        sums = grid.sum(axis=1, keepdims=True)

    # With top-k, the floor has applied top-p already. An infinite top-p rejects nothing.
    top_ps = []
    for sampling in settings:
        if sampling.top_p < 1 and not _has_top_k(sampling, size):
            top_ps.append(sampling.top_p)
        else:
            top_ps.append(math.inf)
    first, *later = _noise(draws, _rounds(min(*top_ps, 1)), columns)
    line, column, weight = _race(grid, sums, *first)
    tokens = _token(line, column, columns, size)
    shares = mx.array([[[top_p]] for top_p in top_ps])
    for noise in later:
        grid = _above(grid, weight)
        sums = grid.sum(axis=1, keepdims=True)
        line, column, weight = _race(grid, sums, *noise)
        likelier = sums.sum(axis=2, keepdims=True)
        tokens = _replace_rejected(tokens, likelier, total, shares, line, column, columns, size)
    return tokens.flatten()


def _race(
    grid: mx.array, sums: mx.array, line_noise: mx.array, column_noise: mx.array
) -> tuple[mx.array, mx.array, mx.array]:
    """The line, column and weight of each row's winner. `sums` are those of the grid's columns."""
    column = mx.argmax(sums / column_noise, axis=2, keepdims=True)
    within = mx.take_along_axis(grid, column, axis=2)
    line = mx.argmax(within / line_noise, axis=1, keepdims=True)
    return line, column, mx.take_along_axis(within, line, axis=1)


@_fused()
def _weights(logits: mx.array, maxima: mx.array, scales: mx.array) -> mx.array:
    """Unnormalised probabilities, of which the likeliest token's is 1."""
    # On a CPU, MLX's `power` takes less than half the time of its `exp`.
    return mx.power(2.0, (logits.astype(mx.float32) - maxima.astype(mx.float32)) * scales)


@_fused()
def _above(weights: mx.array, floor: mx.array) -> mx.array:
    """The weights that exceed the floor, and zeros for the others."""
    return weights * mx.sign(mx.maximum(weights - floor, 0))


@_fused()
def _token(line: mx.array, column: mx.array, columns: int, size: int) -> mx.array:
    """The token at a place in the grid. Only weights that are not numbers choose the padding."""
    return mx.minimum(line * columns + column, size - 1)


@_fused()
def _replace_rejected(
    tokens: mx.array,
    likelier: mx.array,
    total: mx.array,
    top_p: mx.array,
    line: mx.array,
    column: mx.array,
    columns: int,
    size: int,
) -> mx.array:
    """Take a round's winner where the tokens likelier than the last hold top-p of the weight."""
    return mx.where(likelier >= total * top_p, _token(line, column, columns, size), tokens)


def _rounds(top_p: float) -> int:
    """How many rounds of rejection sampling a top-p takes.

    Whatever the weights, the number of rejections is at most Poisson with the mean ln(1/p).
    """
    mean = -math.log(max(top_p, _TOLERATED))
    term = covered = math.exp(-mean)
    rounds = 1
    while 1 - covered > _TOLERATED:
        term *= mean / rounds
        covered += term
        rounds += 1
    return rounds


def _noise(draws: list[Draw], rounds: int, columns: int) -> list[tuple[mx.array, mx.array]]:
    """Each round's noise, for the grid's lines and for its columns."""
    # Odd multipliers spread the positions and rounds, so that nearby seeds share no keys.
    starts = [seed + position * 0x9E3779B97F4A7C15 for _, seed, position in draws]
    keys = [
        divmod((start + number * 0xD1B54A32D192ED03) % 2**64, 2**32)
        for number in range(rounds)
        for start in starts
    ]
    if compiles():
        # Random bits cannot be traced shapeless. Padding to a power of two keeps the traces few.
        keys += [(0, 0)] * ((1 << (len(keys) - 1).bit_length()) - len(keys))
    by_line, by_column = _exponential(mx.array(keys, mx.uint32), columns)
    cuts = list(range(len(draws), len(keys), len(draws))[:rounds])
    return list(zip(mx.split(by_line, cuts), mx.split(by_column, cuts), strict=True))[:rounds]


@_fused(shapeless=False)
def _exponential(keys: mx.array, columns: int) -> tuple[mx.array, mx.array]:
    """Exponential noise for each key, as [keys, lines, 1] and [keys, 1, columns]."""
    uniform = mx.vmap(lambda key: mx.random.uniform(1e-12, 1.0, (_LINES + columns, 1), key=key))
    by_line, by_column = mx.split(-mx.log(uniform(keys)), [_LINES], axis=1)
    return by_line, by_column.swapaxes(1, 2)


def _has_top_k(sampling: Sampling, size: int) -> bool:
    return 0 < sampling.top_k < size


def _floor(weights: mx.array, settings: list[Sampling]) -> mx.array | None:
    """Each row's lowest weight that min-p allows, and top-k with the top-p that follows it."""
    ranked = [
        row for row, sampling in enumerate(settings) if _has_top_k(sampling, weights.shape[1])
    ]
    if not ranked and not any(sampling.min_p for sampling in settings):
        return None
    floor = _column([float(sampling.min_p) for sampling in settings])
    if len(ranked) == len(settings):
        return mx.maximum(floor, _top_k_floor(weights, settings))
    if ranked:
        picked = mx.array(ranked)
        lowest = _top_k_floor(weights[picked], [settings[row] for row in ranked])
        floor[picked] = mx.maximum(floor[picked], lowest)
    return floor


def _top_k_floor(weights: mx.array, settings: list[Sampling]) -> mx.array:
    """Each row's lowest weight that is left by top-k, and then by top-p."""
    counts = [sampling.top_k for sampling in settings]
    best = mx.sort(largest(weights, max(counts))[1], axis=-1)[:, ::-1]
    best = best * (mx.arange(max(counts)) < _column(counts))
    above = mx.cumsum(best, axis=-1, inclusive=False) / best.sum(axis=-1, keepdims=True)
    # Rounding can carry the sum to 1 early, which must not cut a row that has no top-p.
    limits = _column([sampling.top_p if sampling.top_p < 1 else math.inf for sampling in settings])
    kept = ((best > 0) & (above < limits)).sum(axis=-1, keepdims=True)
    return mx.take_along_axis(best, mx.maximum(kept - 1, 0), axis=-1)


def largest(values: mx.array, count: int) -> tuple[mx.array, mx.array]:
    """The indexes and values of each row's largest, in no order.

    On Metal a partition is a sort. The largest all lie in the groups with the largest maxima, so
    only those maxima and those groups are partitioned.
    """
    rows, size = values.shape
    groups = math.ceil(size / _GROUP)
    if count >= groups:
        indexes = mx.argpartition(-values, count - 1, axis=-1)[:, :count]
        return indexes, mx.take_along_axis(values, indexes, axis=-1)
    missing = -size % _GROUP
    if missing:
        values = mx.pad(values, [(0, 0), (0, missing)], constant_values=-math.inf)
    maxima = values.reshape(rows, _GROUP, groups).max(axis=1)
    best = mx.argpartition(-maxima, count - 1, axis=-1)[:, :count]
    members = (best[:, :, None] + mx.arange(_GROUP, dtype=mx.uint32) * groups).reshape(rows, -1)
    candidates = mx.take_along_axis(values, members, axis=-1)
    picked = mx.argpartition(-candidates, count - 1, axis=-1)[:, :count]
    return mx.take_along_axis(members, picked, -1), mx.take_along_axis(candidates, picked, -1)


def _column(values: list[float] | list[int]) -> mx.array:
    return mx.array([[value] for value in values])
