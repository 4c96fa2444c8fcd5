"""Turns changing hypotheses for a window into a transcript that only grows."""

import re

# Scripts that are written without spaces go a character at a time.
_UNSPACED = "\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"
_WORD = re.compile(rf"\s*(?:[{_UNSPACED}]|[^\s{_UNSPACED}]+)")


class LocalAgreement:
    """The LocalAgreement policy: a word is sent once two passes in a row agree on it."""

    def __init__(self) -> None:
        # The words already sent for audio that is still in the window.
        self._sent: list[str] = []
        self._previous: list[str] = []

    def interim(self, text: str) -> str:
        """Return the unsent words that this hypothesis shares with the previous one.

        The last word may be only half spoken, so it waits.
        """
        fresh, _ = _strip_common_prefix(_WORD.findall(text), self._sent)
        count = 0
        for new, old in zip(fresh[:-1], self._previous[:-1], strict=False):
            if _normalize(new) != _normalize(old):
                break
            count += 1
        self._sent += fresh[:count]
        self._previous = fresh[count:]
        return "".join(fresh[:count])

    def finalize(self, text: str) -> str:
        """Return the unsent rest of a final hypothesis.

        Words that were sent beyond its end are remembered, so the next window won't repeat them.
        """
        fresh, self._sent = _strip_common_prefix(_WORD.findall(text), self._sent)
        self._previous = []
        return "".join(fresh)


def _normalize(word: str) -> str:
    return "".join(filter(str.isalnum, word.casefold()))


def _strip_common_prefix(words: list[str], sent: list[str]) -> tuple[list[str], list[str]]:
    """Align the two lists' starts by edit distance, and return what is left of each.

    Words are matched, inserted or deleted, but never substituted. So a rewording may repeat a word,
    which is better than losing one.
    """
    new_words, sent_words = list(map(_normalize, words)), list(map(_normalize, sent))
    row = list(range(len(new_words) + 1))
    # Each way to end is (edits, sent words used, new words used).
    endings = [] if new_words else [(0, 0, 0)]
    for used, word in enumerate(sent_words, start=1):
        above, row = row, [used]
        for index, other in enumerate(new_words):
            row.append(above[index] if word == other else min(above[index + 1], row[-1]) + 1)
        if row[-1] < len(new_words) / 2:
            endings.append((row[-1], used, len(new_words)))
    endings += [(edits, len(sent_words), index) for index, edits in enumerate(row)]
    _, used_sent, used_words = min(endings, key=lambda ending: (ending[0], -ending[1], -ending[2]))
    return words[used_words:], sent[used_sent:]
