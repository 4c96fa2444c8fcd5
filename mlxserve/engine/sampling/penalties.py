"""The logits processors that discourage repetition: the three penalties, and DRY."""

import mlx.core as mx

from mlxserve.engine.sampling.bans import BAN
from mlxserve.engine.sampling.history import History
from mlxserve.protocol.logits import Dry

# DRY measures a run up to this many tokens past the allowed length. With its usual base, the
# penalty is a ban long before.
_LONGEST_EXCESS = 48


def repetition(
    logits: mx.array, history: History, factor: float, window: int | None, earlier: mx.array | None
) -> mx.array:
    """Damp every token that has occurred, in the prompt too, as transformers does.

    `earlier` marks the prompt's tokens, where the history does not hold them.
    """
    seen = history.counts(window) > 0
    damped = mx.where(logits > 0, logits / factor, logits * factor)
    if earlier is not None:
        seen = seen | earlier
    return mx.where(seen, damped, logits)


def presence(logits: mx.array, history: History, penalty: float, window: int | None) -> mx.array:
    """Lower every token that the reply holds. The prompt does not count, as at OpenAI."""
    return logits - penalty * (history.reply.counts(window) > 0)


def frequency(logits: mx.array, history: History, penalty: float, window: int | None) -> mx.array:
    """Lower every token by how often the reply holds it."""
    return logits - penalty * history.reply.counts(window)


def dry(logits: mx.array, history: History, options: Dry, breakers: mx.array) -> mx.array:
    """Lower each token that followed an earlier occurrence of the last few tokens.

    `breakers` has a flag for each token, and a set one for the history's padding.
    """
    count, longest = history.span(options.window), options.allowed_length + _LONGEST_EXCESS
    padding = [(0, 0), (longest, 0)]
    tokens = mx.pad(history.last(count), padding, constant_values=history.vocabulary)
    # For each token of the window, those before it: [draws, count, longest]. It is only a view.
    before = mx.as_strided(tokens, (history.draws, count, longest), (tokens.shape[1], 1, 1))
    # A breaker matches nothing, and so ends every run.
    ending = tokens[:, -longest:]
    ending = mx.where(breakers[ending], history.vocabulary + 1, ending)
    # A run's length is the distance back to the nearest token that differs.
    distances = mx.arange(longest, dtype=mx.uint8)[::-1]
    lengths = mx.where(before == ending[:, None], longest, distances).min(axis=-1)

    excess = lengths.astype(mx.float32) - options.allowed_length
    amounts = mx.minimum(options.multiplier * mx.power(options.base, excess), BAN)
    following = tokens[:, longest:]
    amounts = mx.where((excess < 0) | breakers[following], 0, amounts)
    penalties = mx.zeros((history.draws, history.vocabulary + 1))
    rows = mx.arange(history.draws)[:, None]
    return logits - penalties.at[rows, following].maximum(amounts)[:, :-1]
