"""The logits processors that cut tokens by their probability: typical-p and XTC.

As in llama.cpp, they see the distribution before the temperature, and so also apply to a greedy
draw.
"""

import random

import mlx.core as mx

from mlxserve.engine.sampling.history import History
from mlxserve.engine.sampling.sampler import largest
from mlxserve.protocol.logits import LogitsOptions


def typical(logits: mx.array, history: History, share: float, top_k: int) -> mx.array:
    """Keep the tokens whose surprise is nearest the entropy, until they hold this share.

    Top-k comes first, which also spares sorting the whole vocabulary.
    """
    candidates = logits
    if 0 < top_k < logits.shape[1]:
        _, candidates = largest(logits, top_k)
    probabilities = mx.softmax(candidates, axis=-1)
    # A token's surprise differs from the entropy as much as its logit does from the mean logit.
    mean = mx.where(probabilities > 0, probabilities * candidates, 0).sum(axis=-1, keepdims=True)
    distances = mx.abs(candidates - mean)
    order = mx.argsort(distances, axis=-1)
    nearer = mx.cumsum(mx.take_along_axis(probabilities, order, -1), axis=-1, inclusive=False)
    last = (nearer < share).sum(axis=-1, keepdims=True) - 1
    limit = mx.take_along_axis(distances, mx.take_along_axis(order, mx.maximum(last, 0), -1), -1)
    kept = (mx.abs(logits - mean) <= limit) & (logits >= candidates.min(axis=-1, keepdims=True))
    return mx.where(kept, logits, -mx.inf)


def exclude_top_choices(
    logits: mx.array,
    history: History,
    options: LogitsOptions,
    min_p: float,
    seed: int,
    ends: mx.array,
) -> mx.array:
    """XTC: in some draws, cut all tokens that reach the threshold but the least likely of them.

    Min-p comes first, or it would be measured from what is left. Tokens in `ends` are spared, or
    replies would run on. Like a draw, the chance is keyed by the seed and the position.
    """
    positions = range(history.position, history.position + history.draws)
    chances = [random.Random(f"xtc/{seed}/{position}").random() for position in positions]
    applies = [[chance < options.xtc_probability] for chance in chances]
    if not any(flag for (flag,) in applies):
        return logits
    weights = mx.exp(logits - logits.max(axis=-1, keepdims=True))
    unlikely = weights < min_p
    total = mx.where(unlikely, 0, weights).sum(axis=-1, keepdims=True)
    is_top = (weights >= options.xtc_threshold * total) & (weights > 0) & ~unlikely
    least = mx.where(is_top, weights, mx.inf).min(axis=-1, keepdims=True)
    cut = unlikely | ((weights > least) & ~ends)
    return mx.where(cut & mx.array(applies), -mx.inf, logits)
