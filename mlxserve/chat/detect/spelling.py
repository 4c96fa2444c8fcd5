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
    pairs, start = format.pairs, format.opener + format.name_template
    if pairs is None:
        arguments = r"\s*(?P<next>\{)"
    elif start.rstrip(OPTIONAL_NEWLINE).endswith(NAME):
        # Only what comes next shows that the name is whole.
        arguments = rf"\s*(?P<next>{_next_pair_or_closer(pairs, format)})"
    else:
        arguments = ""
    # In a series of messages, a call that follows other text starts one of its own.
    new_message = (thinking.separator if thinking else "") if format.opener else format.separator
    lead = rf"({escape(new_message)}\s*)?" if new_message else ""
    later = _pattern(format.separator + format.name_template)
    if (inner := format.name_template.rfind("<", 0, format.name_template.rfind(NAME))) > 0:
        # Where the name is written twice, a later call may have only the inner tag.
        later = f"({later}|{_pattern(format.name_template[inner:])})"
    tags = TAG.findall(start)
    reserved = _reserved(format.opener, answer) if format.marker else "".join(tags[-1:])
    return replace(
        format,
        head=lead + _pattern(start) + arguments,
        next_head=rf"\s*{later}{arguments}" if format.separator else "",
        tails=_tails(format.closer),
        last_tails=_tails(format.terminator),
        pairs=pairs and _pairs_with_patterns(pairs, format),
        reserved=(reserved,) if reserved else (),
        bare=not (tags or format.marker),
        fallback=_json_fallback(format),
        parse_fallback=lambda body, _: json.loads(body, strict=False),
    )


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
    if (space := pairs.before[-1]).isspace():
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
