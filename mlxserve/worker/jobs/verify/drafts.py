"""Draft tokens by script, so that every width is tried and rows roll back unequally."""

import math
import random

from mlxserve.engine.sequence import Sequence
from mlxserve.engine.spec_decode.ngram import NgramProposer
from mlxserve.engine.spec_decode.policy import PLAIN, DraftPlan, Speculator
from mlxserve.engine.spec_decode.proposer import Proposer

# The most draft tokens that are right in a step. More would end a reply before every width ran.
_MAX_RIGHT = 2
# With a drafter, one drafted step in this many is the drafter's.
_DRAFTER_TURN = 3


class _ScriptedProposer(NgramProposer):
    """Drafts the start of a reply that is already known, and then wrong tokens."""

    def __init__(self, replies: dict[Sequence, list[int]], vocabulary: int) -> None:
        super().__init__()
        self._known = replies
        self._vocabulary = vocabulary
        self._random = random.Random(0)

    def continuation(self, sequence: Sequence, count: int) -> list[int]:
        right = self._random.randint(0, _MAX_RIGHT)
        drafts = self._known[sequence][sequence.num_generated :][: min(right, count)]
        return drafts + self._random.choices(range(self._vocabulary), k=count - len(drafts))


class ScriptedSpeculator(Speculator):
    """Takes each width in turn, with scripted drafts or those of the model's drafter."""

    def __init__(
        self,
        replies: dict[Sequence, list[int]],
        widths: tuple[int, ...],
        vocabulary: int,
        drafter: Proposer | None,
    ) -> None:
        super().__init__(widths, drafter)
        self._replies = replies
        self._scripted = _ScriptedProposer(replies, vocabulary)
        # Widest and narrowest in turn, so that even a few steps span them.
        pairs = zip(reversed(widths), widths, strict=True)
        self._order = list(dict.fromkeys(width for pair in pairs for width in pair))
        # Each drafted step's plan, by the draft tokens that were verified before it. So a plan
        # that was postponed is replaced by the next.
        self._plans: dict[int, DraftPlan] = {}

    @property
    def steps(self) -> list[DraftPlan]:
        """The plan of each drafted step that has run."""
        drafted = self._drafted
        return [step for before, step in self._plans.items() if before < drafted]

    @property
    def _drafted(self) -> int:
        return sum(sequence.drafted for sequence in self._replies)

    def plan(self, rows: list[Sequence], max_size: float = math.inf) -> DraftPlan:
        """Drafts wait until no row is in prefill, or the first might end before the last joins."""
        waiting = (row for row in self._replies if row.admitted_at and not row.num_generated)
        if not rows or any(waiting) or not all(row.num_generated for row in rows):
            return PLAIN
        turn = len(self.steps)
        room = min(row.max_tokens - row.num_sampled for row in rows)
        width = min(self._order[turn % len(self._order)], room)
        if width * len(rows) > max_size:
            width = int(max_size) // len(rows)
        if width < 2:
            return PLAIN
        drafter = self.drafter if turn % _DRAFTER_TURN == 1 else None
        self._plans[self._drafted] = plan = DraftPlan.even(rows, drafter or self._scripted, width)
        return plan
