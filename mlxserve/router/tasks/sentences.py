"""Splits text into the sentences that are spoken one at a time."""

from collections.abc import Iterator

import regex

# A shorter sentence is joined to the next, since models garble a word or two on their own.
MIN_BYTES = 20
# A longer one is cut at a clause or a word. This keeps within Kokoro's 510 phonemes. Lengths are in
# UTF-8, where a Chinese character counts as three letters, and takes about as long to say.
MAX_BYTES = 300

_END = regex.compile(
    r"""
      (?<!\b(?:\p{Lu}|Mrs?|Ms|Dr|Prof|St|vs|e\.g|i\.e))  # Not an initial, or a title.
      [\p{Sentence_Terminal}…] [\p{Pe}\p{Pf}"']*+ \s++ (?!\p{Ll})
    | [。！？]++ [\p{Pe}\p{Pf}]*+                         # These scripts have no spaces.
    | \n \s*+ (?!\p{Ll})                                  # Unless a line was only wrapped.
    """,  # noqa: RUF001
    regex.VERBOSE,
)
# Searched backwards, in order of preference.
_PAUSES = (regex.compile(r"(?r)[,;:]\s|[，、；：—]"), regex.compile(r"(?r)\s"))  # noqa: RUF001
# The end of a clause: its punctuation, or in English the space before a conjunction.
_CLAUSE_END = regex.compile(
    r"[,;:]\s++|[，、；：—]|\s(?=(?:and|but|because|which|while|although|unless)\s)"  # noqa: RUF001
)


def is_speakable(text: str) -> bool:
    """Whether text holds a letter or a digit. A model makes noise of anything else."""
    return any(map(str.isalnum, text))


def split_sentences(text: str) -> Iterator[str]:
    """Yield the sentences, with single spaces. It looks only a sentence ahead."""
    start = 0
    while start < len(text):
        end = start + _first_length(text[start : start + MAX_BYTES + 1])
        sentence = " ".join(text[start:end].split())
        if is_speakable(sentence):
            yield sentence
        start = end


def finished_length(text: str, is_whole: bool, at_clause: bool) -> int:
    """How many characters to speak first, of a text that may still grow. With 0, wait for more."""
    start = text[: MAX_BYTES + 1]
    length = _first_length(start)
    if at_clause:
        clause = _CLAUSE_END.search(start, _characters_in(start, MIN_BYTES))
        if clause and clause.end() < length:
            length = clause.end()
    # Only what comes next can show that a sentence has ended.
    return length if is_whole or length < len(text) else 0


def _characters_in(text: str, num_bytes: int) -> int:
    return len(text.encode()[:num_bytes].decode(errors="ignore"))


def _first_length(text: str) -> int:
    """How many characters of the text to speak first."""
    least, most = _characters_in(text, MIN_BYTES), _characters_in(text, MAX_BYTES)
    found = _END.search(text, least, most)
    if found:
        return found.end()
    if most == len(text):
        return most
    pauses = (pause.search(text, most // 3, most) for pause in _PAUSES)
    return next((pause.end() for pause in pauses if pause), most)
