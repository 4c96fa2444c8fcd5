"""One call of the model, over any number of tokens for each row of one or more caches."""

import contextlib

import mlx.core as mx
import numpy as np

from mlxserve.engine.kv_cache.feed import Feed, attention_pass, recurrent_pass
from mlxserve.models.interface import Model, Row
from mlxserve.models.lora.adapted import adapted_pass
from mlxserve.models.recurrence import Mixer, SegmentedPass


def call_model(
    model: Model,
    feeds: list[Feed],
    tokens: mx.array,
    handles: bool,
    mixers: list[Mixer],
    head_tokens: list[int] | None = None,
) -> tuple[mx.array, SegmentedPass | None]:
    """Append these tokens, which are all rows' in turn, and return their lazy logits.

    With `handles`, attention runs by block. With `mixers`, recurrent layers run by segment. A pass
    that is no rectangle needs both. `head_tokens` are those that a hook lets reach the output head.
    """
    rows = []
    for feed in feeds:
        feed_rows = _rows(feed)
        # Only prefill reaches a picture's tokens, and each of its feeds has one row.
        first = feed_rows[0]
        feed.bidirectional = [
            (item.start - first.start, item.end - first.start)
            for item in first.media_in_pass()
            if item.bidirectional
        ]
        rows += feed_rows

    offset: int | mx.array = max(row.start for row in rows)
    if is_rectangle(feeds):
        tokens = tokens.reshape(len(rows), -1)
        if len(rows) > 1 and not model.supplies_positions:
            offset = mx.array([row.start for row in rows])
    elif model.supplies_positions:
        tokens = tokens.reshape(1, -1)
    else:
        # Such a model takes one position for each line of its input, so each token is a line.
        tokens = tokens.reshape(-1, 1)
        positions = [np.arange(row.start, row.start + row.num_tokens) for row in rows]
        offset = mx.array(np.concatenate(positions).astype(np.int32))

    recurrent = recurrent_pass(feeds, mixers) if mixers else contextlib.nullcontext()
    adapters = adapted_pass(rows, tokens.shape, head_tokens)
    with adapters, attention_pass(feeds, offset, handles), recurrent as segmented:
        logits = model.forward(tokens, feeds[0].cache.layers, rows)
    return logits, segmented


def is_rectangle(feeds: list[Feed]) -> bool:
    """Whether a pass is one batch whose rows all get the same number of tokens."""
    return len(feeds) == 1 and len(set(feeds[0].num_tokens)) == 1


def _rows(feed: Feed) -> list[Row]:
    media = feed.media or [[]] * len(feed.num_tokens)
    adapters = feed.adapters or [None] * len(feed.num_tokens)
    return list(map(Row, feed.cache.lengths, feed.num_tokens, media, adapters))
