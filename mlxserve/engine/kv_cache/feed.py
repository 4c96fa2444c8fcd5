"""Feeds tokens to one or more batches' caches in a single forward pass.

The model is handed the first cache's layers. For the length of the pass, they stand for them all.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import mlx.core as mx

from mlxserve.engine.kv_cache.attention import NO_PASS, AttentionPass, StoredBlock, attend
from mlxserve.engine.kv_cache.cache import KVCache
from mlxserve.engine.kv_cache.layout import Bidirectional, BlockLayout
from mlxserve.models import seams
from mlxserve.models.lora.handle import Lora
from mlxserve.models.packing import Block, split_into_blocks
from mlxserve.models.placement import Placement
from mlxserve.models.recurrence import Mixer, Segment, SegmentedPass, State, join_rows, rows_of


@dataclass(eq=False)
class Feed:
    """One cache's part in a pass."""

    cache: KVCache
    # For each of its rows.
    num_tokens: list[int]
    media: list[list[Placement]] = field(default_factory=list)
    # Whether some of the tokens are drafts, which may be taken back.
    is_rewindable: bool = False
    # For a single row: after how many of its tokens a snapshot is wanted, in ascending order.
    cuts: list[int] = field(default_factory=list)
    bidirectional: Bidirectional = ()
    # For each of its rows, if any has one.
    adapters: list[Lora | None] = field(default_factory=list)
    # Its recurrent layers' segments, if the pass runs them by segment.
    segments: list[Segment] = field(default_factory=list)

    @classmethod
    def rectangle(cls, cache: KVCache, width: int, bidirectional: Bidirectional = ()) -> "Feed":
        """The same number of tokens for each row."""
        return cls(cache, [width] * len(cache.lengths), bidirectional=bidirectional)

    def state_after(self, num_tokens: int) -> State:
        """A single row's recurrent state at one of its cuts, or at its end."""
        if num_tokens == self.num_tokens[0] or not self.segments:
            return self.cache.recurrent.state()
        return self.segments[self.cuts.index(num_tokens)].after


@contextlib.contextmanager
def attention_pass(
    feeds: list[Feed], offset: int | mx.array, handles: bool = True
) -> Iterator[None]:
    """Surrounds a pass that appends to these caches. Without `handles`, it has only one block."""
    first_cache = feeds[0].cache
    for window, layers in first_cache.attention.items():
        blocks = _stored_blocks(feeds, window)
        layers.current = AttentionPass(blocks, offset, handles, first_cache.max_score_bytes)
    try:
        with seams.attention_replaced(attend) if handles else contextlib.nullcontext():
            yield
    finally:
        for layers in first_cache.attention.values():
            layers.current = NO_PASS
    for feed in feeds:
        feed.cache.advance(feed.num_tokens)


@contextlib.contextmanager
def recurrent_pass(feeds: list[Feed], mixers: list[Mixer]) -> Iterator[SegmentedPass]:
    """Surrounds a pass whose recurrent layers run by segment."""
    first_token = 0
    for feed in feeds:
        feed.segments = _segments(feed, first_token)
        first_token += sum(feed.num_tokens)
    segments = [segment for feed in feeds for segment in feed.segments]
    segmented = SegmentedPass(mixers, feeds[0].cache.recurrent.layers, segments)
    with segmented.running():
        yield segmented
    for feed in feeds:
        # Cuts divide one row's tokens, so its state is the last segment's. Other segments are rows.
        ends = feed.segments[-1:] if feed.cuts else feed.segments
        feed.cache.recurrent.restore(join_rows([segment.after for segment in ends]))


def _stored_blocks(feeds: list[Feed], window: int | None) -> list[StoredBlock]:
    """Make room in each group's buffers, and cut its rows into blocks."""
    stored = []
    first_token = 0
    for feed in feeds:
        remaining = iter(feed.num_tokens)
        for buffers in feed.cache.attention[window].groups:
            num_tokens = list(itertools.islice(remaining, len(buffers.layout.lengths)))
            buffers.reserve(max(num_tokens))
            for block in split_into_blocks(num_tokens, first_token):
                layout = BlockLayout(buffers.layout, block, feed.bidirectional)
                stored.append(StoredBlock(buffers, layout))
            first_token += sum(num_tokens)
    return stored


def _segments(feed: Feed, first_token: int) -> list[Segment]:
    state = feed.cache.recurrent.state()
    segments = []
    if feed.cuts:
        for start, end in itertools.pairwise([0, *feed.cuts, feed.num_tokens[0]]):
            segments.append(Segment(Block(first_token + start, 0, 1, end - start), state))
            state = segments[-1].after
        return segments
    for block in split_into_blocks(feed.num_tokens, first_token):
        is_replayable = feed.is_rewindable and block.width > 1
        segments.append(Segment(block, rows_of(state, block.rows), is_replayable))
    return segments
