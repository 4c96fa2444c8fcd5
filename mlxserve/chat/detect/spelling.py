"""Writes a format's lenient patterns from its canonical spelling."""

import json
import re
from dataclasses import replace

from regex import escape

from mlxserve.chat.detect.affixes import atoms
from mlxserve.chat.formats import (
    ANY_ID,
    ANY_NUMBER,
    CALL_ID,
    END,
    KIND,
    NAME,
    NUMBER,
    OPTIONAL_NEWLINE,
    REST_OF_JSON,
    TAG,
    AnswerFormat,
    Format,
    KeyValueSyntax,
    ReasoningFormat,
)

_PLACEHOLDERS = {NAME: NAME, CALL_ID: ANY_ID, NUMBER: ANY_NUMBER, KIND: r"(?P<kind>\w+)"}
_KEY = r"""(?P<key>[^\s/<>"'(){}\[\],=:][^<>"\n=(){}]{0,127}?)"""
_CLOSING_PIECE = re.compile(r"<[^<>]*>|\w+|\S")


def with_patterns(format: Format, thinking: ReasoningFormat | None, answer: AnswerFormat) -> Format:
    """Complete a format that has only its spelling, given the markup of the rest of a reply."""
    start = format.opener + format.name_template
    tags = TAG.findall(start)
    reserved = "".join(tags[-1:])
    if format.marker:
        reserved = _reserved(format.opener, answer)
    pairs = None
    if format.pairs:
        pairs = _pairs_with_patterns(format.pairs, format)
    return replace(
        format,
        head=_new_message(format, thinking) + _pattern(start) + _arguments_start(format),
        next_head=_next_head(format),
        tails=_tails(format.closer),
        last_tails=_tails(format.terminator),
        pairs=pairs,
        reserved=(reserved,) if reserved else (),
        bare=not (tags or format.marker),
        fallback=_json_fallback(format),
        parse_fallback=lambda body, _: json.loads(body, strict=False),
    )


def _new_message(format: Format, thinking: ReasoningFormat | None) -> str:
    """The pattern of the optional header before a call, where a reply is a series of messages."""
    header = ""
    if not format.opener:
        header = format.separator
    elif thinking:
        header = thinking.separator
    return rf"({escape(header)}\s*)?" if header else ""


def _arguments_start(format: Format) -> str:
    """The pattern that looks ahead from a call's head to its arguments."""
    if format.pairs is None:
        return r"\s*(?P<next>\{)"
    if (format.opener + format.name_template).rstrip(OPTIONAL_NEWLINE).endswith(NAME):
        # Only what comes next shows that the name is whole.
        return rf"\s*(?P<next>{_next_pair_or_closer(format.pairs, format)})"
    return ""


def _next_head(format: Format) -> str:
    """The pattern of a later call's head, if that differs from the first's."""
    if not format.separator:
        return ""
    head = _pattern(format.separator + format.name_template)
    inner_tag = format.name_template.rfind("<", 0, format.name_template.rfind(NAME))
    if inner_tag > 0:
        # Where the name is written twice, a later call may have only the inner tag.
        head = f"({head}|{_pattern(format.name_template[inner_tag:])})"
    return rf"\s*{head}{_arguments_start(format)}"


def _reserved(opener: str, answer: AnswerFormat) -> str:
    """The shortest start of an opener, up to a tag, that an answer's markup does not hold."""
    starts = (opener[: tag.end()] for tag in TAG.finditer(opener))
    others = "".join((*answer.openers, *answer.closers))
    return next((start for start in starts if start not in others), "")


def _pairs_with_patterns(pairs: KeyValueSyntax, format: Format) -> KeyValueSyntax:
    gap = "".join(sorted(set(pairs.separator.strip())))
    opening = rf"[\s{escape(gap)}]*" + _pattern(pairs.before).replace(NAME, _KEY)
    if pairs.quote:
        return replace(pairs, opening=opening)
    # White space next to a value is layout only if the template writes it.
    space = pairs.before[-1]
    if space.isspace():
        opening += rf"({space}|(?P<next>[^{space}]))"
    closing = _pattern(pairs.after)
    if pairs.after[:1].isspace():
        closing = rf"{pairs.after[0]}?{closing}" if closing else pairs.after[0]
    if NAME not in pairs.after and pairs.after.strip("\n" + OPTIONAL_NEWLINE):
        # The closing tag may also occur inside a value.
        closing += rf"[\s{escape(gap)}]*(?P<next>{_next_pair_or_closer(pairs, format)}|{END})"
    return replace(pairs, opening=opening, closing=closing)


def _next_pair_or_closer(pairs: KeyValueSyntax, format: Format) -> str:
    starts = [pairs.before.partition(NAME)[0], *_CLOSING_PIECE.findall(format.closer)[:1]]
    return "|".join(filter(None, map(_pattern, [*starts, format.terminator])))


def _json_fallback(format: Format) -> str:
    """The pattern of calls that are JSON between two tags, for reading keys in another order."""
    opener, closer = format.marker, "".join(TAG.findall(format.closer + format.terminator)[-1:])
    is_json = re.match(r'[\s\[]*\{\s*"name"', format.opener.removeprefix(opener))
    if format.pairs or not (opener and closer and is_json):
        return ""
    body = rf'[\s\[]*\{{\s*(?="){REST_OF_JSON}'
    return rf"{escape(opener)}(?P<body>{body})({escape(closer)}|{END})"


def _tails(text: str) -> tuple[str, ...]:
    pieces = _CLOSING_PIECE.findall(text.replace(OPTIONAL_NEWLINE, "\n"))
    return tuple(rf"\s*{_pattern(piece)}" for piece in pieces)


def _pattern(text: str) -> str:
    """A pattern for this text, with any white space or none between its tags and words."""
    pieces = (atom for atom in atoms(text) if atom.strip() and atom != OPTIONAL_NEWLINE)
    return r"\s*".join(_PLACEHOLDERS.get(piece) or escape(piece) for piece in pieces)
