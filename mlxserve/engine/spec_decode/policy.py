"""Chooses each step's proposer and draft width from measured acceptance and cost."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from mlxserve.engine.sequence import Sequence
from mlxserve.engine.spec_decode.costs import WIDTHS, StepCosts
from mlxserve.engine.spec_decode.forced import ForcedProposer
from mlxserve.engine.spec_decode.ngram import NgramProposer
from mlxserve.engine.spec_decode.proposer import Proposer

# Drafts must promise this much over plain steps, for the estimates are rough.
_WORTHWHILE = 1.03
# Rows step together, so one with poor drafts pays for its neighbours'. None may fall further behind
# plain decoding than a step, and this share of its tokens.
_TOLERATED_LOSS = 0.03
# Each batch size has costs of its own to measure, and a wide step is dear in a batch. So a batch
# starts from the narrowest, and tries no new width while it is behind by this share of its tokens.
_EXPLORING_LOSS = 0.01
_HOPELESS = 0.03
# Costs are kept apart for contexts up to this long, and then for each fourfold of it.
_SHORT_CONTEXT = 2048


class DraftPlan(NamedTuple):
    """Who drafts in one step, and how much. The tokens are proposed when it is executed."""

    proposer: Proposer | None
    # The most tokens that a row is fed: its last one, and its drafts.
    width: int

    def width_of(self, sequence: Sequence) -> int:
        return min(self.width, sequence.max_step_tokens)

    def narrowed(self, max_width: int) -> "DraftPlan":
        if min(self.width, max_width) == 1:
            return PLAIN
        return DraftPlan(self.proposer, min(self.width, max_width))


PLAIN = DraftPlan(None, 1)


@dataclass
class _History:
    """How one sequence's drafts have fared."""

    # The sequence's own counts, when they were last looked at.
    drafted: int
    accepted: int
    # Its accepted tokens, less what drafted steps have cost it beyond plain ones.
    lead: float = 0.0


class Speculator:
    """The policy of speculative decoding. With no `widths`, it never drafts."""

    def __init__(self, widths: tuple[int, ...] = (), drafter: Proposer | None = None) -> None:
        self._widths = widths
        self.ngram, self.drafter = NgramProposer(), drafter
        self._proposers: list[Proposer] = [ForcedProposer(), self.ngram, *filter(None, [drafter])]
        self._costs: dict[tuple[int, int], StepCosts] = {}
        self._histories: dict[Sequence, _History] = {}

    def observe(self, sequence: Sequence, token: int) -> None:
        """Learn from a generated token, which has been appended already."""
        if not self._widths:
            return
        if sequence not in self._histories:
            self._histories[sequence] = _History(sequence.drafted, sequence.accepted)
        for proposer in self._proposers:
            proposer.observe(sequence, token)

    def record(self, rows: list[Sequence], plan: DraftPlan, seconds: float | None) -> None:
        """Learn from a step: how many drafts were accepted, and its time if that was measured."""
        unmeasured = StepCosts(self._widths, first_width=4 if len(rows) == 1 else 2)
        costs = self._costs.setdefault(_load(rows), unmeasured)
        if plan.proposer is None:
            if seconds is not None:
                costs.record_plain(seconds)
            return
        cost = 1.0
        if seconds is not None:
            cost = costs.record(plan.proposer is self.drafter, plan.width, seconds)
        for sequence in rows:
            if history := self._histories.get(sequence):
                drafted = sequence.drafted - history.drafted
                accepted = sequence.accepted - history.accepted
                history.drafted, history.accepted = sequence.drafted, sequence.accepted
                history.lead += accepted - (cost - 1)
                plan.proposer.record(sequence, accepted, drafted)

    def forget(self, sequence: Sequence) -> None:
        self._histories.pop(sequence, None)
        for proposer in self._proposers:
            proposer.forget(sequence)

    def plan(self, rows: list[Sequence]) -> DraftPlan:
        """The next step's drafts. A sequence's first step is always plain, which measures one."""
        if not rows or not all(sequence in self._histories for sequence in rows):
            return PLAIN
        return self.choose(rows)

    def choose(self, rows: list[Sequence]) -> DraftPlan:
        """The proposer and width that promise the most tokens for their cost."""
        costs = self._costs.get(_load(rows), StepCosts())
        best, speed = PLAIN, _WORTHWHILE
        for proposer in self._proposers:
            gains = [_gains(proposer.chances(row))[: row.max_step_tokens] for row in rows]
            if sum(own[-1] for own in gains) < speed * len(rows):
                continue
            for width, cost in costs.of(proposer is self.drafter, self._may_explore(rows)).items():
                expected = [own[min(width, len(own)) - 1] for own in gains]
                mean = sum(expected) / len(rows) / cost
                pairs = zip(rows, expected, strict=True)
                if mean > speed and all(self._affords(row, gain, cost) for row, gain in pairs):
                    best, speed = DraftPlan(proposer, width), mean
                if width >= max(map(len, gains)):
                    break
        return best

    def _may_explore(self, rows: list[Sequence]) -> bool:
        spare = (self._histories[row].lead + _EXPLORING_LOSS * row.generated for row in rows)
        return len(rows) == 1 or sum(spare) >= 0

    def _affords(self, sequence: Sequence, gain: float, cost: float) -> bool:
        lead = self._histories[sequence].lead
        return gain >= cost or lead + gain - cost >= -1 - _TOLERATED_LOSS * sequence.generated


def _load(rows: list[Sequence]) -> tuple[int, int]:
    """What a step's cost depends on: its batch size, and roughly its longest context."""
    longest = max(len(sequence.tokens) for sequence in rows)
    return len(rows), ((longest // _SHORT_CONTEXT).bit_length() + 1) // 2


def _gains(chances: Iterable[float]) -> list[float]:
    """The tokens to expect from a step of width 1, 2 and so on, for as long as that still grows."""
    gains, survival = [1.0], 1.0
    for chance in itertools.islice(chances, WIDTHS[-1] - 1):
        if (survival := survival * chance) < _HOPELESS:
            break
        gains.append(gains[-1] + survival)
    return gains
