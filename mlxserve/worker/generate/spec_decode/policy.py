"""Chooses each step's drafts from measured acceptance and measured cost. It holds no arrays."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from mlxserve.worker.generate.sequence import Sequence
from mlxserve.worker.generate.spec_decode.costs import WIDTHS, Costs
from mlxserve.worker.generate.spec_decode.ngram import NgramProposer, Rate, model_rates

LOOKUP, MODEL = "lookup", "model"
# Drafts must promise this much over plain steps, for the estimates are rough.
_WORTHWHILE = 1.03
# Rows step together, so one with poor drafts pays for its neighbours'. None may fall further behind
# plain decoding than a step, and this share of its tokens.
_TOLERATED_LOSS = 0.03
_HOPELESS = 0.03


class Plan(NamedTuple):
    source: str
    # The tokens that each row is fed: its last one, and its drafts.
    width: int


class Speculator:
    def __init__(self, has_draft_model: bool) -> None:
        self.costs = Costs()
        self._lookup_rates = model_rates()
        self._model_rate = Rate(0.7, memory=256) if has_draft_model else None
        self._lookups: dict[Sequence, NgramProposer] = {}
        self._rates: dict[Sequence, Rate] = {}
        # What drafted steps have cost each sequence beyond plain ones, in plain steps.
        self._spent: defaultdict[Sequence, float] = defaultdict(float)

    def observe(self, sequence: Sequence, token: int) -> None:
        """Call once the token has been appended."""
        if sequence in self._lookups:
            self._lookups[sequence].observe(token)
        else:
            self._lookups[sequence] = NgramProposer(sequence.tokens, self._lookup_rates)
        if self._model_rate:
            # With no news a rate drifts back to its prior, and the draft model gets another try.
            self._rates.setdefault(sequence, Rate(self._model_rate, memory=128)).record(0, 0)

    def rate_model(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self._rates[sequence].record(accepted, min(accepted + 1, drafted))

    def record(self, rows: list[Sequence], plan: Plan, seconds: float) -> None:
        cost = self.costs.record(len(rows), *plan, seconds)
        for each in rows:
            if each in self._lookups:
                self._spent[each] += cost - 1

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)
        self._rates.pop(sequence, None)
        self._spent.pop(sequence, None)

    def plan(self, rows: list[Sequence]) -> Plan | None:
        """None is a plain step. A sequence's first is always plain, which measures one."""
        if not rows or not all(each in self._lookups for each in rows):
            return None
        room = min(each.max_tokens - each.launched for each in rows)
        options = {LOOKUP: [_gains(self._lookups[each].chances()) for each in rows]}
        if self._model_rate:
            options[MODEL] = [_gains(itertools.repeat(self._rates[each].value)) for each in rows]
        best, speed = None, _WORTHWHILE
        for source, gains in options.items():
            if sum(each[-1] for each in gains) < speed * len(rows):
                continue
            for width, cost in self.costs.of(len(rows), source).items():
                expected = [each[min(width, len(each)) - 1] for each in gains]
                mean = sum(expected) / len(rows) / cost
                if (
                    width <= room
                    and mean > speed
                    and all(self._affords(*pair, cost) for pair in zip(rows, expected, strict=True))
                ):
                    best, speed = Plan(source, width), mean
        return best

    def _affords(self, sequence: Sequence, gain: float, cost: float) -> bool:
        lead = sequence.accepted - self._spent[sequence]
        return gain >= cost or lead + gain - cost >= -1 - _TOLERATED_LOSS * sequence.generated

    def look_up(self, sequence: Sequence, count: int) -> list[int]:
        return self._lookups[sequence].draft(count)


def _gains(chances: Iterable[float]) -> list[float]:
    """The tokens to expect from a step of width 1, 2 and so on, for as long as that still grows."""
    gains, survival = [1.0], 1.0
    for chance in itertools.islice(chances, WIDTHS[-1] - 1):
        if (survival := survival * chance) < _HOPELESS:
            break
        gains.append(gains[-1] + survival)
    return gains
