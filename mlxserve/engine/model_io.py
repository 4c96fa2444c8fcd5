"""What goes into the model runner, and what comes out."""

from dataclasses import dataclass, field

import mlx.core as mx

from mlxserve.engine.kv_cache.feed import Feed
from mlxserve.models.recurrence import SegmentedPass, State


@dataclass
class ChunkInput:
    """A chunk of one sequence's prompt."""

    id: int
    num_tokens: int
    # How many of its last tokens want logits.
    num_logits: int
    # The positions in it, or at its end, at which to take a snapshot. In ascending order.
    snapshots: list[int]
    # The tokens to make room for, so that a prompt's chunks do not each move what came before.
    room: int


@dataclass
class PassInput:
    """One forward pass, in plain data. Its tokens are the decoding rows', and then the chunks'."""

    # The rows of one batch, and how many tokens each is fed. All of those want logits.
    decode_ids: list[int]
    num_decode_tokens: list[int]
    chunks: list[ChunkInput]
    max_score_bytes: int


@dataclass
class ModelOutput:
    """A forward pass that has not been evaluated."""

    # [rows, tokens, vocabulary]. In a pass that wants only some, those are a single row.
    logits: mx.array
    # In the pass's shape, by the index of a decoder layer. -1 is the final norm.
    hidden_states: dict[int, mx.array]
    # Its inputs. The tokens are all rows', in turn.
    feeds: list[Feed]
    tokens: mx.array
    # For taking part of it back: a replay if the family allows one, or else the state before it.
    segmented: SegmentedPass | None = None
    initial_state: State = field(default_factory=list)

    def tokens_of(self, feed: Feed) -> slice:
        """Where a feed's tokens are among the pass's."""
        first = sum(sum(other.num_tokens) for other in self.feeds[: self.feeds.index(feed)])
        return slice(first, first + sum(feed.num_tokens))
