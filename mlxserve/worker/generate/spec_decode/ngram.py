"""Guesses that a sequence will go on as it did the last time that it said the same thing."""

from collections.abc import Iterator

# A match of this many tokens is followed for as long as it holds, with no search for a better one.
_TRUSTED = 8
# The most drafts for each token that has matched.
_REACH = 3
# Matches are rated by kind, and a kind holds the lengths from each of these.
_KINDS = (1, 2, 3, 4, 6, 8, 16)
_KIND_OF = [sum(length >= start for start in _KINDS) - 1 for length in range(_KINDS[-1] + 1)]


class Rate:
    """How often guesses of one kind were right of late. With little to go on, it is its prior."""

    _PRIOR_WEIGHT = 3.0

    def __init__(self, prior: "Rate | float", memory: int) -> None:
        self._prior = prior
        self._decay = 1 - 1 / memory
        self._hits = self._tries = 0.0
        self.value: float = prior.value if isinstance(prior, Rate) else prior
        self._start = self.value

    def record(self, hits: int, tries: int) -> None:
        self._hits = self._hits * self._decay + hits
        self._tries = self._tries * self._decay + tries
        weight = self._PRIOR_WEIGHT
        self.value = (self._hits + self._start * weight) / (self._tries + weight)
        if isinstance(self._prior, Rate):
            self._prior.record(hits, tries)


def model_rates() -> list[Rate]:
    """What a model's sequences start from, and add to."""
    return [Rate(length / (length + 3), memory=512) for length in _KINDS]


class NgramProposer:
    """Each token that comes is checked against the guess, so rates are learnt without drafting.

    The tokens are kept as the characters of a string, whose search runs in C and needs no index.
    """

    def __init__(self, tokens: list[int], shared: list[Rate]) -> None:
        self._text = "".join(map(chr, tokens))
        self._rates = [Rate(each, memory=32) for each in shared]
        # Where the guess is, and how many tokens before it match the latest ones.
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
        """That each draft is right, if those before it were. A short match vouches for few."""
        lengths = range(self._length, (_REACH + 1) * self._length)
        return (self._rate(length).value for length in lengths)

    def draft(self, count: int) -> list[int]:
        """A match that runs into the present repeats itself."""
        rest = self._text[self._at : self._at + count] if self._length else ""
        return list(map(ord, (rest * count)[:count]))

    def _rate(self, length: int) -> Rate:
        return self._rates[_KIND_OF[min(length, _KINDS[-1])]]

    def _search(self) -> None:
        """The latest place among those that match the longest."""
        text, end = self._text, len(self._text) - 1
        for length in range(max(self._length, 1), min(_TRUSTED, end) + 1):
            start = text.rfind(text[-length:], 0, end)
            if start < 0:
                return
            end = start + length
            self._at, self._length = end, length
