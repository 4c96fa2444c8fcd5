"""What the scheduler has decided for one step."""

from dataclasses import dataclass, field

from mlxserve.engine.limits import Group
from mlxserve.engine.sequence import Sequence
from mlxserve.engine.spec_decode.policy import PLAIN, DraftPlan
from mlxserve.engine.traits import BASE_SCORE_BYTES


@dataclass
class SchedulerOutput:
    """One step, to be carried out in the order of these fields."""

    preempted: list[Sequence] = field(default_factory=list)
    # Each starts with as many tokens from the prefix cache as its `num_computed` says.
    admitted: list[Sequence] = field(default_factory=list)
    # What is left for the prefix cache and for encoded pictures.
    spare_bytes: int = 0
    # How many tokens each sequence is fed. One with drafts gets fewer, if fewer are proposed.
    num_scheduled_tokens: dict[Sequence, int] = field(default_factory=dict)
    # Those sequences again: the ones that decode, and the ones that get a chunk of their prompt.
    decode_groups: list[Group] = field(default_factory=list)
    prefills: list[Sequence] = field(default_factory=list)
    drafts: DraftPlan = PLAIN
    # What unfused attention's scores may take, and how long the vision tower may run.
    max_score_bytes: int = BASE_SCORE_BYTES
    prefill_seconds: float = 0.0

    def end_of(self, sequence: Sequence) -> int:
        """How many tokens a sequence's cache will hold after this step."""
        return sequence.num_computed + self.num_scheduled_tokens[sequence]
