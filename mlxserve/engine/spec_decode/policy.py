"""Chooses each sequence's proposer and number of drafts, from measured acceptance and cost.

A step's cost depends on the tokens in its whole pass, so every row pays for its neighbours' drafts.
The plan is the one with the highest geometric mean of the rows' speeds. So one row may slow three
others by a fifth only if that makes it twice as fast itself.
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from mlxserve.engine.sequence import Sequence
from mlxserve.engine.spec_decode.costs import WIDTHS, StepCosts
from mlxserve.engine.spec_decode.forced import ForcedProposer
from mlxserve.engine.spec_decode.ngram import NgramProposer
from mlxserve.engine.spec_decode.proposer import Outcome, Proposer
from mlxserve.engine.spec_decode.replies import ReplyIndex

# Drafts must promise this speed-up over plain steps, since the estimates are rough.
_WORTHWHILE = 1.03
# A row with no drafts is sure to lose time, where its neighbours only may gain. So one of them must
# expect this many tokens from the step. That keeps prose's chance matches out of a batch.
_WORTH_SLOWING_OTHERS = 2.0
# Each batch size has costs of its own to measure, and a wide step is expensive in a batch. So a
# batch tries no new size of pass while drafts have lost it this share of its tokens.
_EXPLORING_LOSS = 0.01
# A draft token with less than this chance of being kept is not considered.
_MIN_CHANCE = 0.03
# Costs are kept apart for contexts up to this long, and then for each fourfold of it.
_SHORT_CONTEXT = 2048


class RowDraft(NamedTuple):
    """Who drafts for a row, and at most how many tokens."""

    proposer: Proposer
    num_tokens: int


@dataclass(frozen=True)
class DraftPlan:
    """One step's drafts. The tokens are proposed when it is executed."""

    # Only the rows that draft.
    rows: dict[Sequence, RowDraft] = field(default_factory=dict)
    # The size of pass that it was priced at, in tokens.
    size: int = 0

    @classmethod
    def even(cls, rows: list[Sequence], proposer: Proposer, width: int) -> "DraftPlan":
        """The same width for every row that has room for it."""
        drafts = {}
        for sequence in rows:
            count = min(width, sequence.max_step_tokens) - 1
            if count:
                drafts[sequence] = RowDraft(proposer, count)
        return cls(drafts, width * len(rows)) if drafts else PLAIN

    def width_of(self, sequence: Sequence) -> int:
        """The most tokens that a row is fed: its last one, and its drafts."""
        draft = self.rows.get(sequence)
        return 1 + draft.num_tokens if draft else 1

    def counts(self, proposer: Proposer, rows: list[Sequence]) -> list[int]:
        """How many tokens one proposer drafts for each of these rows."""
        drafts = map(self.rows.get, rows)
        return [draft.num_tokens if draft and draft.proposer is proposer else 0 for draft in drafts]

    @property
    def proposers(self) -> list[Proposer]:
        return list(dict.fromkeys(draft.proposer for draft in self.rows.values()))


PLAIN = DraftPlan()


class _Offer(NamedTuple):
    """The tokens that a row can expect from a step with some number of drafts, and from whom."""

    gain: float
    proposer: Proposer


# For one row: the best offer for no draft token, for one, and so on.
_Offers = list[_Offer]


@dataclass
class _History:
    """How one sequence's drafts have fared."""

    # The sequence's own counts, when they were last looked at.
    drafted: int
    accepted: int
    # Its accepted tokens, less what drafted steps have cost it beyond plain ones.
    net_gain: float = 0.0


class Speculator:
    """The policy of speculative decoding. With no `widths`, it never drafts."""

    def __init__(
        self,
        widths: tuple[int, ...] = (),
        drafter: Proposer | None = None,
        replies: ReplyIndex | None = None,
        pads_rows: bool = False,
    ) -> None:
        """`pads_rows` is for a model whose passes are rectangles, as wide as their widest row."""
        self._widths = widths
        self._pads_rows = pads_rows
        self.ngram = NgramProposer(replies)
        self.drafter = drafter
        # The proposers that cost nothing to run, and then the one that does.
        self._tiers: list[list[Proposer]] = [[ForcedProposer(), self.ngram]]
        if drafter:
            self._tiers.append([drafter])
        self._proposers = list(itertools.chain(*self._tiers))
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
        if plan is PLAIN:
            if seconds is not None:
                self._costs_for(rows).record_plain(seconds)
            return
        cost = 1.0
        if seconds is not None:
            cost = self._costs_for(rows).record(self.drafter in plan.proposers, plan.size, seconds)
        for sequence in rows:
            history = self._histories.get(sequence)
            if history is None:
                continue
            num_verified = sequence.drafted - history.drafted
            num_accepted = sequence.accepted - history.accepted
            history.drafted, history.accepted = sequence.drafted, sequence.accepted
            history.net_gain += num_accepted - (cost - 1)
            draft = plan.rows.get(sequence)
            if draft:
                outcome = Outcome(draft.num_tokens, num_verified, num_accepted)
                draft.proposer.record(sequence, outcome)

    def forget(self, sequence: Sequence) -> None:
        self._histories.pop(sequence, None)
        for proposer in self._proposers:
            proposer.forget(sequence)

    def plan(self, rows: list[Sequence], max_size: float = math.inf) -> DraftPlan:
        """The next step's drafts, which bring its rows to at most `max_size` tokens in all.

        A sequence's first step is always plain, which measures one.
        """
        if not rows or not all(sequence in self._histories for sequence in rows):
            return PLAIN
        return self.choose(rows, max_size)

    def choose(self, rows: list[Sequence], max_size: float) -> DraftPlan:
        """The best plan, of those without the drafter and those with it."""
        best, best_speed = PLAIN, _WORTHWHILE
        offers: list[_Offers] = [[] for _ in rows]
        for proposers in self._tiers:
            for proposer in proposers:
                for row, sequence in enumerate(rows):
                    gains = _gains(proposer.chances(sequence), sequence.max_step_tokens)
                    offers[row] = _better_offers(offers[row], gains, proposer)
            if _mean_gain(offers, [len(row_offers) - 1 for row_offers in offers]) < best_speed:
                continue
            costs = self._costs_for(rows).of(self.drafter in proposers, self._may_explore(rows))
            sizes = [size for size in costs if size <= max_size]
            for size, counts in self._allocations(offers, sizes):
                speed = _mean_gain(offers, counts) / costs[size]
                if speed > best_speed and _is_fair(offers, counts):
                    plan = _plan(rows, offers, counts, size)
                    # Without the drafter it would be measured as another kind of step.
                    if not set(proposers).isdisjoint(plan.proposers):
                        best, best_speed = plan, speed
        return best

    def _allocations(
        self, offers: list[_Offers], sizes: list[int]
    ) -> Iterator[tuple[int, list[int]]]:
        """Each row's number of drafts in each size of pass, up to the first that holds them all."""
        max_counts = [len(row_offers) - 1 for row_offers in offers]
        counts = [0] * len(offers)
        rows_by_merit = _rows_by_merit(offers)
        for size in sizes:
            if self._pads_rows:
                counts = [min(size // len(offers) - 1, count) for count in max_counts]
            else:
                for row in itertools.islice(rows_by_merit, size - len(offers) - sum(counts)):
                    counts[row] += 1
            yield size, counts
            if counts == max_counts:
                return

    def _costs_for(self, rows: list[Sequence]) -> StepCosts:
        """A step's cost depends on its batch size, and roughly on its longest context."""
        longest = max(len(sequence.tokens) for sequence in rows)
        key = len(rows), ((longest // _SHORT_CONTEXT).bit_length() + 1) // 2
        if key not in self._costs:
            self._costs[key] = StepCosts(self._widths, len(rows), self._pads_rows)
        return self._costs[key]

    def _may_explore(self, rows: list[Sequence]) -> bool:
        spare = (
            self._histories[row].net_gain + _EXPLORING_LOSS * row.num_generated for row in rows
        )
        return len(rows) == 1 or sum(spare) >= 0


def _gains(chances: Iterable[float], max_width: int) -> list[float]:
    """The tokens to expect from 0 drafts, from 1 and so on, for as long as that still grows."""
    gains = [1.0]
    survival = 1.0
    for chance in itertools.islice(chances, min(max_width, WIDTHS[-1]) - 1):
        survival *= chance
        if survival < _MIN_CHANCE:
            break
        gains.append(gains[-1] + survival)
    return gains


def _better_offers(offers: _Offers, gains: list[float], proposer: Proposer) -> _Offers:
    """A row's offers, with this proposer's wherever it promises more."""
    better = list(offers)
    for count, gain in enumerate(gains):
        if count == len(better):
            better.append(better[-1] if better else _Offer(gain, proposer))
        if gain > better[count].gain:
            better[count] = _Offer(gain, proposer)
    return better


def _rows_by_merit(offers: list[_Offers]) -> Iterator[int]:
    """The row that should get each further draft token: the one that it speeds up the most."""

    def speed_ups(row: int) -> Iterator[tuple[float, int]]:
        for before, after in itertools.pairwise(offers[row]):
            yield after.gain / before.gain, row

    return (row for _, row in heapq.merge(*map(speed_ups, range(len(offers))), reverse=True))


def _mean_gain(offers: list[_Offers], counts: list[int]) -> float:
    logs = [
        math.log(row_offers[count].gain) for row_offers, count in zip(offers, counts, strict=True)
    ]
    return math.exp(sum(logs) / len(logs))


def _is_fair(offers: list[_Offers], counts: list[int]) -> bool:
    """Whether every row drafts, or else one gains enough for the others to wait for it."""
    if all(counts):
        return True
    gains = [row_offers[count].gain for row_offers, count in zip(offers, counts, strict=True)]
    return max(gains) >= _WORTH_SLOWING_OTHERS


def _plan(rows: list[Sequence], offers: list[_Offers], counts: list[int], size: int) -> DraftPlan:
    drafts = {}
    for sequence, row_offers, count in zip(rows, offers, counts, strict=True):
        if count:
            drafts[sequence] = RowDraft(row_offers[count].proposer, count)
    return DraftPlan(drafts, size)
