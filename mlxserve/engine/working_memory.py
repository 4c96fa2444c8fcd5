"""The memory that a step needs beyond its sequences' own, and the bounds that follow from it."""

from typing import NamedTuple

from mlxserve.engine.limits import Limits
from mlxserve.engine.prefill_budget import tiled
from mlxserve.engine.scheduler_output import SchedulerOutput
from mlxserve.engine.sequence import Sequence
from mlxserve.engine.snapshots import next_turn
from mlxserve.engine.spec_decode.policy import PLAIN
from mlxserve.engine.traits import BASE_SCORE_BYTES

# The most free memory that unfused attention's scores may take.
MAX_MORE_SCORE_BYTES = 2**29
# A worker's own memory covers the activations of this many tokens, and a sliding window's buffers
# have room for that many. A longer chunk takes free memory for them.
FREE_ACTIVATION_TOKENS = 512
FREE_WINDOW_TOKENS = 128


class WorkingMemory(NamedTuple):
    """Activations, windows, attention's scores and snapshots each get a quarter of what is free."""

    limits: Limits
    # What the running sequences leave of the budget.
    free_bytes: int

    @property
    def _quarter(self) -> int:
        return self.free_bytes // 4

    def max_tokens(self) -> int:
        """The most tokens that a step's activations and windows have room for."""
        tokens = FREE_ACTIVATION_TOKENS + self._quarter // max(self.limits.activation_bytes, 1)
        if self.limits.window:
            in_windows = FREE_WINDOW_TOKENS + self._quarter // self.limits.window_token_bytes
            tokens = min(tokens, in_windows)
        return tiled(tokens)

    def max_score_bytes(self, prompts: list[Sequence]) -> int:
        idle_bytes = max(map(self.limits.idle_bytes, prompts))
        return BASE_SCORE_BYTES + min(idle_bytes + self._quarter, MAX_MORE_SCORE_BYTES)

    def drop_snapshots_that_do_not_fit(self, step: SchedulerOutput) -> None:
        """A pass makes all of its snapshots at once. It may always make one."""
        room = self._quarter
        has_one = False
        for sequence in step.prefills:
            positions = sequence.snapshots_within(sequence.num_computed, step.end_of(sequence))
            # The next turn's is worth the most, and after it the later ones.
            best = next_turn(sequence)
            positions.sort(key=lambda position: (position != best, -position))
            for position in positions:
                size = self.limits.snapshot_bytes(position)
                if has_one and size > room:
                    sequence.snapshot_positions.remove(position)
                else:
                    has_one = True
                    room -= size

    def bytes_for(self, step: SchedulerOutput, running: list[Sequence]) -> int:
        """What a step takes out of the free memory, and so from the prefix cache."""
        limits = self.limits
        num_tokens = sum(step.num_scheduled_tokens.values())
        total = max(num_tokens - FREE_ACTIVATION_TOKENS, 0) * limits.activation_bytes
        if step.drafts is not PLAIN:
            # Until drafts are verified, a row also has its old recurrent state, and a replayed one.
            total += 2 * limits.recurrent_bytes * sum(map(len, step.decode_groups))
        for sequence in running:
            # A window's buffers hold the whole of a chunk, until the sequence's next pass.
            if sequence.num_to_prefill:
                in_windows = max(sequence.last_chunk_size - FREE_WINDOW_TOKENS, 0)
                total += in_windows * limits.window_token_bytes
        num_pairs = 0
        for sequence in step.prefills:
            start, end = sequence.num_computed, step.end_of(sequence)
            num_pairs = max(num_pairs, (end - start) * end)
            total += sum(map(limits.snapshot_bytes, sequence.snapshots_within(start, end)))
        score_bytes = min(num_pairs * limits.score_bytes, step.max_score_bytes)
        return total + max(score_bytes - BASE_SCORE_BYTES, 0)
