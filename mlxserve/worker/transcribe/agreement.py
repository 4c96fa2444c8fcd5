"""Turns changing guesses at a window's text into text that only grows (LocalAgreement)."""

import re

# Scripts that are written without spaces go a character at a time.
_UNSPACED = "\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"
_WORD = re.compile(rf"\s*(?:[{_UNSPACED}]|[^\s{_UNSPACED}]+)")


class Agreement:
    def __init__(self) -> None:
        # The words already sent for sound that is still in the window.
        self._sent: list[str] = []
        self._previous: list[str] = []

    def guess(self, text: str) -> str:
        """What this pass and the last agree on. A last word may be only half spoken, and waits."""
        fresh, _ = _beyond(_WORD.findall(text), self._sent)
        count = 0
        for new, old in zip(fresh[:-1], self._previous[:-1], strict=False):
            if _plain(new) != _plain(old):
                break
            count += 1
        self._sent += fresh[:count]
        self._previous = fresh[count:]
        return "".join(fresh[:count])

    def settle(self, text: str) -> str:
        """The rest of a text that will not be heard again. Words sent beyond it stay known."""
        fresh, self._sent = _beyond(_WORD.findall(text), self._sent)
        self._previous = []
        return "".join(fresh)


def _plain(word: str) -> str:
    return "".join(filter(str.isalnum, word.casefold()))


def _beyond(words: list[str], sent: list[str]) -> tuple[list[str], list[str]]:
    """What is left of each, once one has been lined up with the other's start.

    Words are only matched, added or dropped, never taken for one another. So a rewording may say a
    word twice, which is better than to lose one.
    """
    ours, theirs = list(map(_plain, words)), list(map(_plain, sent))
    row = list(range(len(ours) + 1))
    # Each way to end is (edits, sent words used, new words used).
    endings = [] if ours else [(0, 0, 0)]
    for used, word in enumerate(theirs, start=1):
        above, row = row, [used]
        for index, other in enumerate(ours):
            row.append(above[index] if word == other else min(above[index + 1], row[-1]) + 1)
        if row[-1] < len(ours) / 2:
            endings.append((row[-1], used, len(ours)))
    endings += [(edits, len(theirs), index) for index, edits in enumerate(row)]
    _, used_sent, used_words = min(endings, key=lambda each: (each[0], -each[1], -each[2]))
    return words[used_words:], sent[used_sent:]
