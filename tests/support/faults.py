"""Faults to plant in the engine, which `mlxserve verify` must catch.

Each takes a function like `setattr`. None touches what the library's own loop runs on.
"""

import mlx.core as mx

from mlxserve.engine import forward
from mlxserve.engine.kv_cache.attention import BatchKVCache
from mlxserve.engine.kv_cache.disk import prefetcher
from mlxserve.engine.kv_cache.layout import Mask
from mlxserve.engine.kv_cache.prefix import PrefixCache, PrefixMatch
from mlxserve.engine.runner import ModelRunner


def wrong_position(patch):
    """Every decoded token is one position late."""
    attention_pass = forward.attention_pass

    def late(feeds, offset, handles):
        is_decoding = feeds[0].is_rewindable or max(feeds[0].num_tokens) == 1
        return attention_pass(feeds, offset + is_decoding, handles)

    patch(forward, "attention_pass", late)


def damaged_in_memory(patch):
    """A prefix comes back with its last array zeroed."""
    take = PrefixCache.take

    def damaged(self, *arguments):
        buffers, snapshot = take(self, *arguments)
        return _last_zeroed(buffers), snapshot

    patch(PrefixCache, "take", damaged)


def damaged_on_disk(patch):
    """An entry is read with its last array zeroed."""
    from_raw = prefetcher.from_raw
    patch(prefetcher, "from_raw", lambda arrays: _last_zeroed(from_raw(arrays)))


def wrong_group_mask(patch):
    """In a pass over several groups, rows see their padding."""
    attend = BatchKVCache.attend

    def unmasked(self, queries, masks, *rest):
        return attend(self, queries, [Mask()] * len(masks) if masks[1:] else masks, *rest)

    patch(BatchKVCache, "attend", unmasked)


def wrong_rollback(patch):
    """Every row keeps as many tokens as the one that accepted the most."""
    rollback = ModelRunner.rollback

    def alike(self, output, kept):
        rollback(self, output, [min(max(kept), fed) for fed in output.feeds[0].num_tokens])

    patch(ModelRunner, "rollback", alike)


def stale_recurrent_state(patch):
    """Attention is rolled back, but the recurrent state keeps the rejected tokens."""
    patch(
        ModelRunner, "_replay", lambda self, output, kept: output.feeds[0].cache.recurrent.state()
    )


def wrong_picture_position(patch):
    """A picture's rows and columns are swapped."""
    from mlxserve.models.vision import VisionModel

    positions = VisionModel._positions
    patch(VisionModel, "_positions", lambda *arguments: positions(*arguments)[[0, 2, 1]])


def never_cached(patch):
    """No answer is wrong, but no prefix is ever found."""
    patch(PrefixCache, "match", lambda self, keys: PrefixMatch(0, 0))


def _last_zeroed(arrays):
    return [*arrays[:-1], mx.zeros_like(arrays[-1])]
