"""Cuts an answer into passages as it is written, and says how each is read aloud."""

from typing import NamedTuple

import regex

from mlxserve.router.tasks.sentences import MAX_BYTES, finished_length

_FENCE = regex.compile(r"^[ \t]*(?:```|~~~)", regex.MULTILINE)
# A heading, a quotation or an item of a list.
_LINE_MARKER = regex.compile(r"^\s*(?:(?:#{1,6}|>+|[-*+•]|\[[ xX]\])\s+)+")
_RULE = regex.compile(r"[-=_*:|\s]*")
# In order. They are not parsed in pairs, since a passage may end inside any of them.
_MARKUP = [
    (regex.compile(pattern), spoken)
    for pattern, spoken in [
        # A link's address. Its label stays.
        (r"\]\([^\s)]*(?:\)|$)", ""),
        (r"<?https?://(?:www\.)?([^\s/>]*\w)(?:/[^\s>]*[\w/])?>?", r"\1"),
        (r"</?[a-zA-Z|][^<>]{0,200}>", " "),
        (r"\[\^\w+\]|!(?=\[)|[\[\]`]|~~|\$\$|\\[()]", ""),
        # Emphasis touches its words, unlike the sign in 2 * 3 or 2*3.
        (r"(?<![\s*])\*++(?!\d)|(?<![\d*])\*++(?!\s)", ""),
        (r"(?<![^\W_])_++|_++(?![^\W_])", ""),
        (r"\\(?:[a-zA-Z]+)?|[{}]", " "),
        (r"^\s*\||\|\s*$", ""),
        (r"\s*\|", ","),
        (r"[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Regional_Indicator}\u200d\ufe0f]", ""),
    ]
]


class Passage(NamedTuple):
    """A stretch of an answer: as the model wrote it, and as a voice should say it."""

    written: str
    spoken: str


class Script:
    """Takes an answer's text in any pieces, and gives passages that add up to it.

    The first is only a clause, so that the sound starts early. Later ones are sentences, which
    sound better, and are ready by the time that they are needed. Blocks of code are silent.
    """

    def __init__(self) -> None:
        self._pending = ""
        self._in_code = False
        self._has_spoken = False

    def add(self, text: str) -> list[Passage]:
        """Return the passages that this text completes."""
        self._pending += text
        return self._take_all(is_last=False)

    def finish(self) -> list[Passage]:
        """Return the rest."""
        return self._take_all(is_last=True)

    def _take_all(self, is_last: bool) -> list[Passage]:
        passages = []
        while self._pending:
            fence = _FENCE.search(self._pending, 0, 2 * MAX_BYTES)
            is_fence = fence is not None and fence.start() == 0
            if is_fence or self._in_code:
                passage = self._take_line_of_code(is_fence, is_last)
            elif fence:
                passage = self._take_prose(self._pending[: fence.start()], is_last=True)
            else:
                passage = self._take_prose(self._pending, is_last)
            if passage is None:
                break
            self._pending = self._pending[len(passage.written) :]
            passages.append(passage)
        return passages

    def _take_line_of_code(self, is_fence: bool, is_last: bool) -> Passage | None:
        line, newline, _ = self._pending.partition("\n")
        if not (newline or is_last):
            return None
        # A line such as ```x``` opens nothing.
        if is_fence and line.count("```") < 2:
            self._in_code = not self._in_code
        return Passage(line + newline, "")

    def _take_prose(self, text: str, is_last: bool) -> Passage | None:
        length = finished_length(text, is_last, at_clause=not self._has_spoken)
        if not length:
            return None
        spoken = without_markup(text[:length])
        if spoken:
            self._has_spoken = True
        return Passage(text[:length], spoken)


def without_markup(text: str) -> str:
    """The words of some Markdown, without its signs, addresses and emoji."""
    lines = []
    for line in text.splitlines():
        if _RULE.fullmatch(line):
            continue
        words, is_block = _LINE_MARKER.subn("", line)
        for pattern, spoken in _MARKUP:
            words = pattern.sub(spoken, words)
        words = words.strip()
        if is_block and words[-1:].isalnum() and f"{line}\n" in text:
            # Or a heading would run on into the next line.
            words += "."
        lines.append(words)
    return " ".join(" ".join(lines).split())
