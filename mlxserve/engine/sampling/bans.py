"""The logits processors that favour or rule out tokens: a bias, `min_tokens` and `bad_words`."""

import mlx.core as mx

from mlxserve.engine.sampling.history import History

# Finite, so that a grammar which allows nothing but banned tokens still gets one.
BAN = 1e4


def bias(logits: mx.array, history: History, amounts: mx.array) -> mx.array:
    return logits + amounts


def min_tokens(logits: mx.array, history: History, count: int, ends: mx.array) -> mx.array:
    """Ban some tokens, such as those that end a reply, until it has this many."""
    if history.position >= count:
        return logits
    return logits.at[: count - history.position, ends].subtract(BAN)


def runs(logits: mx.array, history: History, tokens: mx.array, amounts: mx.array) -> mx.array:
    """Bias the last token of each run, where the reply ends with the run's earlier tokens.

    `tokens` is [runs, tokens], padded on the left with -1.
    """
    starts = tokens[:, :-1]
    recent = history.reply.last(starts.shape[1])[:, None].astype(mx.int32)
    begun = ((recent == starts) | (starts < 0)).all(axis=-1)
    rows = mx.arange(history.draws)[:, None]
    return logits.at[rows, tokens[:, -1]].add(mx.where(begun, amounts, 0))
