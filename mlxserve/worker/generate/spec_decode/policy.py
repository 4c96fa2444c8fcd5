"""Chooses each step's draft width and source from measured acceptance and cost."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mlxserve.worker.generate.sequence import Sequence
from mlxserve.worker.generate.spec_decode.costs import WIDTHS, StepCosts
from mlxserve.worker.generate.spec_decode.ngram import AcceptanceRate, NgramProposer, initial_rates

NGRAM, DRAFT_MODEL = "n-gram", "draft model"
# Drafts must promise this much over plain steps, for the estimates are rough.
_WORTHWHILE = 1.03
# Rows step together, so one with poor drafts pays for its neighbours'. None may fall further behind
# plain decoding than a step, and this share of its tokens.
_TOLERATED_LOSS = 0.03
_HOPELESS = 0.03
# Costs are kept apart for contexts up to this long, and then for each fourfold of it.
_SHORT_CONTEXT = 2048


class DraftPlan(NamedTuple):
    """The draft tokens of one step."""

    source: str
    # The tokens that each row is fed: its last one, and its drafts.
    width: int
    # From the n-gram proposer. A draft model's are made when the step is executed.
    tokens: Mapping[Sequence, list[int]] = {}


PLAIN = DraftPlan("", 1)


@dataclass
class _History:
    """How one sequence's drafts have fared."""

    ngram: NgramProposer
    draft_model_rate: AcceptanceRate
    # The sequence's own counts, when they were last looked at.
    drafted: int
    accepted: int
    # Its accepted tokens, less what drafted steps have cost it beyond plain ones.
    lead: float = 0.0


class Speculator:
    """The policy of speculative decoding. With no `widths`, it never drafts."""

    def __init__(self, widths: tuple[int, ...] = (), has_draft_model: bool = False) -> None:
        self._widths, self._has_draft_model = widths, has_draft_model
        self._ngram_rates = initial_rates()
        self._draft_model_rate = AcceptanceRate(0.7, memory=256)
        self._costs: dict[tuple[int, int], StepCosts] = {}
        self._histories: dict[Sequence, _History] = {}

    def observe(self, sequence: Sequence, token: int) -> None:
        """Learn from a generated token. A sequence's first must have been appended already."""
        if history := self._histories.get(sequence):
            history.ngram.observe(token)
            if self._has_draft_model:
                # With no news a rate drifts back to its prior, and the model gets another try.
                history.draft_model_rate.record(0, 0)
        elif self._widths:
            ngram = NgramProposer(sequence.tokens, self._ngram_rates)
            rate = AcceptanceRate(self._draft_model_rate, memory=128)
            self._histories[sequence] = _History(ngram, rate, sequence.drafted, sequence.accepted)

    def record(self, rows: list[Sequence], plan: DraftPlan, seconds: float) -> None:
        """Learn from a step: its time, and how many of its draft tokens were accepted."""
        costs = self._costs.setdefault(_load(rows), StepCosts(self._widths))
        if plan is PLAIN:
            costs.record_plain(seconds)
            return
        cost = costs.record(plan.source, plan.width, seconds)
        for sequence in rows:
            if history := self._histories.get(sequence):
                drafted = sequence.drafted - history.drafted
                accepted = sequence.accepted - history.accepted
                history.drafted, history.accepted = sequence.drafted, sequence.accepted
                history.lead += accepted - (cost - 1)
                if plan.source == DRAFT_MODEL:
                    history.draft_model_rate.record(accepted, min(accepted + 1, drafted))

    def forget(self, sequence: Sequence) -> None:
        self._histories.pop(sequence, None)

    def plan(self, rows: list[Sequence]) -> DraftPlan:
        """The next step's drafts. A sequence's first step is always plain, which measures one."""
        if not rows or not all(sequence in self._histories for sequence in rows):
            return PLAIN
        plan = self.choose(rows)
        if plan.source != NGRAM:
            return plan
        return plan._replace(tokens={row: self.propose(row, plan.width - 1) for row in rows})

    def choose(self, rows: list[Sequence]) -> DraftPlan:
        """The source and width that promise the most tokens for their cost."""
        histories = [self._histories[sequence] for sequence in rows]
        options = {NGRAM: [_gains(own.ngram.chances()) for own in histories]}
        if self._has_draft_model:
            chances = (itertools.repeat(own.draft_model_rate.value) for own in histories)
            options[DRAFT_MODEL] = list(map(_gains, chances))
        costs = self._costs.get(_load(rows), StepCosts())
        room = min(sequence.max_tokens - sequence.launched for sequence in rows)
        best, speed = PLAIN, _WORTHWHILE
        for source, gains in options.items():
            if sum(own[-1] for own in gains) < speed * len(rows):
                continue
            for width, cost in costs.of(source).items():
                expected = [own[min(width, len(own)) - 1] for own in gains]
                mean = sum(expected) / len(rows) / cost
                if (
                    width <= room
                    and mean > speed
                    and all(self._affords(*pair, cost) for pair in zip(rows, expected, strict=True))
                ):
                    best, speed = DraftPlan(source, width), mean
        return best

    def propose(self, sequence: Sequence, count: int) -> list[int]:
        return self._histories[sequence].ngram.propose(count)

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
