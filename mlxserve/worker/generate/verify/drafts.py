"""Draft tokens by script, so that every width is tried and rows roll back unequally."""

import random

from mlxserve.worker.generate.sequence import Sequence
from mlxserve.worker.generate.spec_decode.policy import (
    DRAFT_MODEL,
    NGRAM,
    PLAIN,
    DraftPlan,
    Speculator,
)

# The most draft tokens that are right in a step. More would end a reply before every width ran.
_MAX_RIGHT = 2
# With a draft model, one drafted step in this many is that model's.
_DRAFT_MODEL_TURN = 3


class ScriptedSpeculator(Speculator):
    """Drafts the start of a reply that is already known, and then wrong tokens."""

    def __init__(
        self,
        replies: dict[Sequence, list[int]],
        widths: tuple[int, ...],
        vocabulary: int,
        has_draft_model: bool,
    ) -> None:
        super().__init__()
        self._replies, self._vocabulary = replies, vocabulary
        self._uses_draft_model = has_draft_model
        # Widest and narrowest in turn, so that even a few steps span them.
        pairs = zip(reversed(widths), widths, strict=True)
        self._order = list(dict.fromkeys(width for pair in pairs for width in pair))
        self._random = random.Random(0)
        # The source and width of each drafted step, by the draft tokens that were verified before
        # it. A plan that was put off is so replaced by the next.
        self._plans: dict[int, tuple[str, int]] = {}

    @property
    def steps(self) -> list[tuple[str, int]]:
        """The source and width of each drafted step that has run."""
        drafted = self._drafted
        return [step for before, step in self._plans.items() if before < drafted]

    @property
    def _drafted(self) -> int:
        return sum(sequence.drafted for sequence in self._replies)

    def plan(self, rows: list[Sequence]) -> DraftPlan:
        """Drafts begin once no row is in prefill, lest the first end before the last has joined."""
        waiting = (row for row in self._replies if row.admitted_at and not row.generated)
        if not rows or any(waiting) or not all(row.generated for row in rows):
            return PLAIN
        turn = len(self.steps)
        room = min(row.max_tokens - row.launched for row in rows)
        width = min(self._order[turn % len(self._order)], room)
        if width < 2:
            return PLAIN
        by_model = self._uses_draft_model and turn % _DRAFT_MODEL_TURN == 1
        self._plans[self._drafted] = DRAFT_MODEL if by_model else NGRAM, width
        if by_model:
            return DraftPlan(DRAFT_MODEL, width)
        return DraftPlan(NGRAM, width, {row: self.propose(row, width - 1) for row in rows})

    def propose(self, sequence: Sequence, count: int) -> list[int]:
        right = self._random.randint(0, _MAX_RIGHT)
        drafts = self._replies[sequence][sequence.generated :][: min(right, count)]
        return drafts + self._random.choices(range(self._vocabulary), k=count - len(drafts))
