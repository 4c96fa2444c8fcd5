"""N-gram drafts, or prompt lookup: a sequence will go on as it did after the same tokens before."""

from collections.abc import Iterable, Iterator

from mlxserve.engine.sequence import Sequence
from mlxserve.engine.spec_decode.proposer import AcceptanceRate

# A match of this many tokens is followed for as long as it holds, with no search for a better one.
_TRUSTED = 8
# The most draft tokens for each token that has matched.
_REACH = 3
# Matches are rated in buckets of length, which start at these.
_BUCKETS = (1, 2, 3, 4, 6, 8, 16)
_BUCKET_OF = [sum(length >= start for start in _BUCKETS) - 1 for length in range(_BUCKETS[-1] + 1)]


def initial_rates() -> list[AcceptanceRate]:
    """A rate for each bucket, which all of a model's sequences start from and add to."""
    return [AcceptanceRate(length / (length + 3), memory=512) for length in _BUCKETS]


class NgramProposer:
    """The `Proposer` of prompt lookup."""

    def __init__(self) -> None:
        self._rates = initial_rates()
        self._matchers: dict[Sequence, NgramMatcher] = {}

    def chances(self, sequence: Sequence) -> Iterable[float]:
        return self._matchers[sequence].chances()

    def propose(self, rows: list[Sequence], count: int) -> list[list[int]]:
        return [self.continuation(sequence, count) for sequence in rows]

    def continuation(self, sequence: Sequence, count: int) -> list[int]:
        return self._matchers[sequence].propose(count)

    def observe(self, sequence: Sequence, token: int) -> None:
        if matcher := self._matchers.get(sequence):
            matcher.observe(token)
        else:
            self._matchers[sequence] = NgramMatcher(sequence.tokens, self._rates)

    def record(self, sequence: Sequence, accepted: int, drafted: int) -> None:
        """There is nothing more to learn: `observe` has checked every token."""

    def forget(self, sequence: Sequence) -> None:
        self._matchers.pop(sequence, None)


class NgramMatcher:
    """Finds one sequence's latest tokens among its earlier ones.

    Each new token is checked against the proposal, so rates are learnt even without drafting. The
    tokens are kept as the characters of a string, whose search runs in C and needs no index.
    """

    def __init__(self, tokens: list[int], shared: list[AcceptanceRate]) -> None:
        self._text = "".join(map(chr, tokens))
        self._rates = [AcceptanceRate(prior, memory=32) for prior in shared]
        # Where the proposal starts, and how many tokens before it match the latest ones.
        self._at = self._length = 0
        self._search()

    def observe(self, token: int) -> None:
        self._text += chr(token)
        if self._length:
            right = self._text[self._at] == self._text[-1]
            self._rate(self._length).record(right, 1)
            self._at, self._length = self._at + 1, self._length + 1 if right else 0
        if self._length < _TRUSTED:
            self._search()

    def chances(self) -> Iterator[float]:
        """The chance that each draft token is right, if those before it were."""
        lengths = range(self._length, (_REACH + 1) * self._length)
        return (self._rate(length).value for length in lengths)

    def propose(self, count: int) -> list[int]:
        """The tokens after the match. One that runs into the present repeats itself."""
        rest = self._text[self._at : self._at + count] if self._length else ""
        return list(map(ord, (rest * count)[:count]))

    def _rate(self, length: int) -> AcceptanceRate:
        return self._rates[_BUCKET_OF[min(length, _BUCKETS[-1])]]

    def _search(self) -> None:
        """Find the longest match of the latest tokens, and of equally long ones the latest."""
        text, end = self._text, len(self._text) - 1
        for length in range(max(self._length, 1), min(_TRUSTED, end) + 1):
            start = text.rfind(text[-length:], 0, end)
            if start < 0:
                return
            end = start + length
            self._at, self._length = end, length
