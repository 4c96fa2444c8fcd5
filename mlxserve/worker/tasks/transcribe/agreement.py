"""Turns changing hypotheses for a window into a transcript that only grows."""

import re

import numpy as np
from numpy.typing import NDArray

# Scripts that are written without spaces go a character at a time.
_UNSPACED = "\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"
_WORD = re.compile(rf"\s*(?:[{_UNSPACED}]|[^\s{_UNSPACED}]+)")
# The most words that are taken for a rewording, with no likeness to what was sent.
_LONGEST_REWORDING = 4


class LocalAgreement:
    """The LocalAgreement policy: a word is sent once two passes in a row agree on it."""

    def __init__(self) -> None:
        # The words already sent for audio that is still in the window.
        self._sent: list[str] = []
        # The letters of the word that followed them when they were sent.
        self._next_word = ""
        # The last hypothesis's unsent words.
        self._previous: list[str] = []

    @property
    def unsent(self) -> str:
        """The rest of the last hypothesis."""
        return "".join(self._previous)

    def interim(self, text: str) -> str:
        """Return the unsent words that this hypothesis shares with the previous one.

        The last word may be only half spoken, so it waits.
        """
        words = _WORD.findall(text)
        fresh = words[self._count_sent(words) :]
        count = 0
        for new, old in zip(fresh[:-1], self._previous[:-1], strict=False):
            if _letters([new]) != _letters([old]):
                break
            count += 1
        self._sent += fresh[:count]
        self._previous = fresh[count:]
        if count:
            self._next_word = _letters(self._previous[:1])
        return "".join(fresh[:count])

    def finalize(self, text: str, is_cut: bool = False) -> str:
        """Return the unsent rest of a final hypothesis.

        If the window `is_cut` short of the audio, words that were sent beyond its end are
        remembered, so that the next window does not repeat them.
        """
        words, self._previous = _WORD.findall(text), []
        if is_cut and self._sent:
            beyond = self._sent_beyond(words)
            if beyond:
                self._sent = beyond
                return ""
        fresh = words[self._count_sent(words) :]
        self._sent = []
        return "".join(fresh)

    def _count_sent(self, words: list[str]) -> int:
        """How many of a hypothesis's first words were sent already, in this wording or another.

        Letters are compared, so that "cannot" matches "can not". A rewording that looks nothing
        like what was sent, as "$25" for "twenty five dollars", ends at the word that followed it.
        """
        if not self._sent:
            return 0
        costs = _edit_costs(_letters(self._sent), _letters(words))[_word_ends(words)]
        count = int(costs.argmin())
        if _letters(words[:count]).endswith(_letters(self._sent[-1:])):
            return count
        nearby = range(max(count - 1, 0), min(count + _LONGEST_REWORDING + 1, len(words)))
        marked = [index for index in nearby if _letters([words[index]]) == self._next_word]
        return min(marked, key=lambda index: costs[index], default=count)

    def _sent_beyond(self, words: list[str]) -> list[str]:
        """If a hypothesis is only a start of the sent words, return the rest of those."""
        sent, new = _letters(self._sent), _letters(words)
        costs = _edit_costs(new, sent)[_word_ends(self._sent)]
        is_alike = costs.min() <= len(new) / 2
        # The other reading is that the sent words are a start of the hypothesis.
        if is_alike and costs.min() < _edit_costs(sent, new).min():
            return self._sent[int(costs.argmin()) :]
        return []


def _letters(words: list[str]) -> str:
    """The words without case, spaces or punctuation, except that a word keeps one character."""
    return "".join("".join(filter(str.isalnum, word.casefold())) or word[-1] for word in words)


def _word_ends(words: list[str]) -> NDArray[np.int64]:
    """How many letters the first 0, 1, 2... words have."""
    return np.cumsum([0, *(len(_letters([word])) for word in words)])


def _edit_costs(old: str, new: str) -> NDArray[np.int64]:
    """How many insertions and deletions turn `old` into each prefix of `new`, by its length."""
    codes = np.array([ord(letter) for letter in new], np.int64)
    lengths = row = np.arange(len(new) + 1)
    for letter in old:
        deleted = row + 1
        deleted[1:] = np.where(codes == ord(letter), row[:-1], deleted[1:])
        # A running minimum covers every number of insertions at once.
        row = np.minimum.accumulate(deleted - lengths) + lengths
    return row
