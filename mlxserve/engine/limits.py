"""What the scheduler knows of a model: its bounds, and what its sequences cost in memory."""

from dataclasses import dataclass
from typing import Self

from mlxserve.engine.sequence import Sequence
from mlxserve.engine.traits import Traits
from mlxserve.hub.checkpoint.footprint import (
    CACHE_GROWTH,
    CACHE_OVERHEAD,
    LONE_OVERHEAD,
    capacity_for,
)
from mlxserve.models.lora.handle import total_size

# A group's longest row is at most twice its shortest, plus this many tokens.
GROUP_SLACK = 1024
# If one pass serves all groups, a few rows of more than this many tokens keep buffers of their own.
# A group adds a few kernels to each layer, which is little beside copying or padding such a row.
LONE_TOKENS = 4096
_MAX_LONE_ROWS = 4
# How many snapshots a prompt gets, depending on their size.
_MIN_SNAPSHOTS, _MAX_SNAPSHOTS = 3, 8

# Rows whose attention caches share buffers, and are padded to the longest.
Group = list[Sequence]


@dataclass(frozen=True)
class Limits:
    """A model's bounds. By default it has every fast path, and takes no memory."""

    max_batch: int
    # A token in a group's buffers, and in those of a row that is alone. Slack is included.
    token_bytes: int = 0
    lone_token_bytes: int = 0
    # A row's sliding window, each token in that, and its recurrent state.
    window: int = 0
    window_token_bytes: int = 0
    recurrent_bytes: int = 0
    # A token's activations in a pass.
    activation_bytes: int = 0
    # Attention's scores, for a pair of tokens. 0 if a fused kernel holds none.
    score_bytes: int = 0
    # A sequence is admitted, and asks for memory, with this many more tokens than it has.
    headroom: int = 0
    # The most that the prefix cache may take, however much is spare.
    prefix_bytes: int = 2**62
    # How many snapshots a prompt gets. 0 for a model that needs none.
    max_snapshots: int = 0
    # Whether a snapshot can be taken from inside a pass.
    snapshots_in_pass: bool = True
    # Whether attention runs by block. Then groups share a pass, and unfused attention is tiled.
    attends_by_block: bool = True
    # Whether chunks share a pass with each other, and also with the tokens that are sampled from.
    packs_chunks: bool = True
    mixes_steps: bool = True

    @classmethod
    def of(cls, traits: Traits, max_batch: int, prefix_bytes: int, token_bytes: float) -> Self:
        """`token_bytes` is an estimate, for a model whose cache is the library's own."""
        if traits.unbatched_because:
            max_batch = 1
            affordable_snapshots = 0
        else:
            token_bytes = traits.token_bytes
            # One prompt's snapshots may take about an eighth of the prefix cache.
            affordable_snapshots = prefix_bytes // 8 // max(traits.snapshot_bytes, 1)
        max_snapshots = 0
        if traits.needs_snapshots and prefix_bytes:
            max_snapshots = min(max(affordable_snapshots, _MIN_SNAPSHOTS), _MAX_SNAPSHOTS)
        return cls(
            max_batch=max_batch,
            token_bytes=int(CACHE_OVERHEAD * token_bytes),
            lone_token_bytes=int(LONE_OVERHEAD * token_bytes),
            window=traits.window,
            window_token_bytes=traits.window_token_bytes,
            recurrent_bytes=traits.recurrent_bytes,
            activation_bytes=traits.activation_bytes,
            score_bytes=traits.score_bytes,
            headroom=CACHE_GROWTH,
            prefix_bytes=prefix_bytes,
            max_snapshots=max_snapshots,
            snapshots_in_pass=traits.snapshots_in_pass,
            attends_by_block=not traits.ungrouped_because,
            packs_chunks=not traits.unpacked_because,
            mixes_steps=not traits.unmixed_because,
        )

    def groups(self, sequences: list[Sequence]) -> list[Group]:
        """Sort rows into groups of similar length."""
        lone = []
        if self.attends_by_block:
            long = [sequence for sequence in sequences if len(sequence.tokens) > LONE_TOKENS]
            # Sorted by a fixed length: rows that overtook each other would be copied each time.
            lone = sorted(long, key=lambda sequence: sequence.prefill_length)[-_MAX_LONE_ROWS:]
        others = [sequence for sequence in sequences if sequence not in lone]
        groups: list[Group] = []
        for sequence in sorted(others, key=lambda sequence: len(sequence.tokens)):
            if groups and len(sequence.tokens) <= 2 * len(groups[-1][0].tokens) + GROUP_SLACK:
                groups[-1].append(sequence)
            else:
                groups.append([sequence])
        return groups + [[sequence] for sequence in lone]

    def bytes_for(self, sequences: list[Sequence], more_tokens: int = 0) -> int:
        """The memory that these sequences take together, with this many more tokens each."""
        total = len(sequences) * self.recurrent_bytes
        total += sum(item.inputs.size for sequence in sequences for item in sequence.media)
        total += total_size(sequence.adapter for sequence in sequences)
        for group in self.groups(sequences):
            longest = len(group[-1].tokens) + more_tokens
            if len(group) == 1:
                total += longest * self.lone_token_bytes
            else:
                total += len(group) * longest * self.token_bytes
            if self.window:
                num_rows = len(group) + len(group) // 4
                num_slots = capacity_for(min(longest, self.window), self.window)
                total += num_rows * num_slots * self.window_token_bytes
        return total

    def snapshot_bytes(self, position: int) -> int:
        return min(position, self.window) * self.window_token_bytes + self.recurrent_bytes

    def idle_bytes(self, sequence: Sequence) -> int:
        """The part of a sequence's memory that only a move of its buffers uses, between passes."""
        return len(sequence.tokens) * self.lone_token_bytes // 20
