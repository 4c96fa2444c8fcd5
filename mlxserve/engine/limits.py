"""What the scheduler knows of a model: its bounds, and what its sequences cost in memory."""

from dataclasses import dataclass
from typing import Self

from mlxserve.engine.sequence import Sequence
from mlxserve.engine.traits import Traits
from mlxserve.hub.checkpoint.footprint import (
    CACHE_GROWTH,
    CACHE_OVERHEAD,
    LONE_OVERHEAD,
    LONE_TOKENS,
)

# A group's longest row is at most twice its shortest, plus this many tokens.
GROUP_SLACK = 1024
# If one pass serves all groups, a few rows of more than this many tokens keep buffers of their own.
# A group adds a few kernels to each layer, which is little beside copying or padding such a row.
_MAX_LONE_ROWS = 4


@dataclass(frozen=True)
class Limits:
    max_batch: int
    # A token in a group's buffers, and in those of a long row that is alone. Slack is included.
    token_bytes: int = 0
    lone_token_bytes: int = 0
    # A row's sliding windows and recurrent state.
    state_bytes: int = 0
    # Attention's scores, for a pair of tokens. 0 if a fused kernel holds none.
    score_bytes: int = 0
    # A sequence is admitted, and asks for memory, with this many more tokens than it has.
    headroom: int = 0
    # The most that the prefix cache may take, however much is spare.
    prefix_bytes: int = 2**62
    # How many snapshots a prompt gets. 0 for a model that needs none.
    max_snapshots: int = 0
    # Whether a snapshot can be taken from inside a pass, and whether a pass can span groups.
    snapshots_in_pass: bool = False
    one_pass: bool = False

    @classmethod
    def of(cls, traits: Traits, max_batch: int, prefix_bytes: int, token_bytes: float) -> Self:
        """`token_bytes` is an estimate, for a model whose cache is the library's own."""
        solo = traits.unbatched_because is not None
        token_bytes = token_bytes if solo else traits.token_bytes
        # One prompt's snapshots may take about an eighth of the prefix cache.
        affordable = 0 if solo else prefix_bytes // 8 // max(traits.state_bytes, 1)
        wants_snapshots = traits.needs_snapshots and prefix_bytes > 0
        return cls(
            max_batch=1 if solo else max_batch,
            token_bytes=int(CACHE_OVERHEAD * token_bytes),
            lone_token_bytes=int(LONE_OVERHEAD * token_bytes),
            state_bytes=traits.state_bytes,
            score_bytes=traits.score_bytes,
            headroom=CACHE_GROWTH,
            prefix_bytes=prefix_bytes,
            max_snapshots=min(max(affordable, 3), 8) if wants_snapshots else 0,
            snapshots_in_pass=traits.snapshots_in_pass,
            one_pass=not traits.ungrouped_because,
        )

    def groups(self, sequences: list[Sequence]) -> list[list[Sequence]]:
        """Sort rows into groups of similar length, each of which is padded to its longest."""
        long = [seq for seq in sequences if self.one_pass and len(seq.tokens) > LONE_TOKENS]
        # By a length that stays put: rows that overtook each other would be copied each time.
        lone = sorted(long, key=lambda sequence: sequence.prefill_length)[-_MAX_LONE_ROWS:]
        others = (sequence for sequence in sequences if sequence not in lone)
        groups: list[list[Sequence]] = []
        for sequence in sorted(others, key=lambda sequence: len(sequence.tokens)):
            if groups and len(sequence.tokens) <= 2 * len(groups[-1][0].tokens) + GROUP_SLACK:
                groups[-1].append(sequence)
            else:
                groups.append([sequence])
        return groups + [[sequence] for sequence in lone]

    def bytes_for(self, sequences: list[Sequence], more: int = 0) -> int:
        """The memory that these sequences take together, with this many more tokens each."""
        total = len(sequences) * self.state_bytes
        total += sum(item.inputs.size for sequence in sequences for item in sequence.media)
        for group in self.groups(sequences):
            longest = len(group[-1].tokens)
            is_lone = self.one_pass and len(group) == 1 and longest > LONE_TOKENS
            size = self.lone_token_bytes if is_lone else self.token_bytes
            total += len(group) * (longest + more) * size
        return total
