"""Running estimates of how often draft tokens are right."""

import bisect
import itertools
from collections import deque
from collections.abc import Iterator

from mlxserve.engine.sequence import Sequence
from mlxserve.engine.spec_decode.proposer import Outcome

# What is expected of a drafter that has not drafted yet.
_FIRST_GUESS = 0.7
# Acceptance falls with a token's depth in the draft. The last rate stands for all that are deeper.
_DEPTHS = 3
# A few misses in a row are usual, so the model's rate counts as this many of a sequence's tries.
_PRIOR_TRIES = 12
# A drafter's confidence is rated in buckets, with these bounds.
_CONFIDENCES = (0.1, 0.2, 0.35, 0.5, 0.7, 0.9)
# Verifying one more token adds up to a tenth to a step, so a less likely token does not pay.
_MIN_CHANCE = 0.1


class AcceptanceRate:
    """How often recent draft tokens were right. With few tries, it stays near its prior."""

    def __init__(self, prior: "AcceptanceRate | float", memory: int, weight: float = 3) -> None:
        """The prior counts as `weight` tries. If it is another rate, that one learns too.

        The prior's current value is used, so the first sequence does not keep the initial guess.
        """
        self._prior = prior
        self._weight = weight
        self._decay = 1 - 1 / memory
        self._hits = self._tries = 0.0
        self.value: float = prior.value if isinstance(prior, AcceptanceRate) else prior

    def record(self, hits: int, tries: int) -> None:
        self._hits = self._hits * self._decay + hits
        self._tries = self._tries * self._decay + tries
        prior = self._prior
        if isinstance(prior, AcceptanceRate):
            prior.record(hits, tries)
            prior = prior.value
        self.value = (self._hits + prior * self._weight) / (self._tries + self._weight)


class RatesByDepth:
    """A drafter's rate at each depth of a draft. It tells how far to draft, before drafting."""

    def __init__(self) -> None:
        self._shared = [AcceptanceRate(_FIRST_GUESS, memory=256) for _ in range(_DEPTHS)]
        self._rates: dict[Sequence, list[AcceptanceRate]] = {}

    def chances(self, sequence: Sequence) -> Iterator[float]:
        values = [rate.value for rate in self._rates[sequence]]
        return itertools.chain(values, itertools.repeat(values[-1]))

    def observe(self, sequence: Sequence) -> None:
        if sequence not in self._rates:
            self._rates[sequence] = [
                AcceptanceRate(prior, 128, _PRIOR_TRIES) for prior in self._shared
            ]
        # With no new tries a rate drifts back to its prior, and the drafter gets another try.
        for rate in self._rates[sequence]:
            rate.record(0, 0)

    def record(self, sequence: Sequence, outcome: Outcome) -> None:
        """A token that was drafted and not verified gained nothing, and so counts as a miss."""
        for depth in range(min(outcome.accepted + 1, outcome.planned)):
            self._rates[sequence][min(depth, _DEPTHS - 1)].record(depth < outcome.accepted, 1)

    def forget(self, sequence: Sequence) -> None:
        self._rates.pop(sequence, None)


class RatesByConfidence:
    """A drafter's rate at each level of its confidence. It tells where to cut a finished draft.

    Confidence is the drafter's probability for its likeliest token. How far that can be trusted
    depends on the drafter, and on whether tokens are sampled, so it is measured.
    """

    def __init__(self) -> None:
        self._greedy = _new_buckets()
        self._sampled = _new_buckets()
        # Each sequence's last draft, cut or not, with the rate that each token is evidence for.
        self._unchecked: dict[Sequence, deque[tuple[int, AcceptanceRate]]] = {}

    def cut(self, sequence: Sequence, tokens: list[int], confidences: list[float]) -> list[int]:
        """The start of a draft that is worth verifying, which is at least its first token."""
        buckets = self._sampled if sequence.sampling.temperature else self._greedy
        rates = [buckets[bisect.bisect(_CONFIDENCES, value)] for value in confidences]
        self._unchecked[sequence] = deque(zip(tokens, rates, strict=True))
        chance = 1.0
        for depth, rate in enumerate(rates):
            chance *= rate.value
            if chance < _MIN_CHANCE:
                return tokens[: max(depth, 1)]
        return tokens

    def observe(self, sequence: Sequence, token: int) -> None:
        """Check the draft against a generated token. So a cut that was too early is noticed."""
        draft = self._unchecked.get(sequence)
        if draft:
            expected, rate = draft.popleft()
            rate.record(token == expected, 1)
            if token != expected:
                draft.clear()

    def forget(self, sequence: Sequence) -> None:
        self._unchecked.pop(sequence, None)


def _new_buckets() -> list[AcceptanceRate]:
    return [AcceptanceRate(_FIRST_GUESS, memory=256) for _ in range(len(_CONFIDENCES) + 1)]
