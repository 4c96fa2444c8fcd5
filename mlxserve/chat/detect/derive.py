"""Derives a tool format from the calls that a template writes.

Calls that differ in one thing are rendered, and what stays the same is the markup. The result is a
guess, which counts only if it then reads those calls back.
"""

import re
from dataclasses import replace
from typing import Any

from mlxserve.chat.detect.affixes import shared_end, shared_start
from mlxserve.chat.detect.probe import (
    CALL,
    FIRST,
    ID_STEM,
    KEY,
    SECOND,
    SECOND_CALL,
    VALUE,
    Call,
)
from mlxserve.chat.detect.replies import TemplateReplies
from mlxserve.chat.detect.spelling import with_patterns
from mlxserve.chat.formats import (
    CALL_ID,
    KIND,
    NAME,
    NUMBER,
    OPTIONAL_NEWLINE,
    Format,
    KeyValueSyntax,
)

_SECOND_KEY, _NUMERAL = "probe_b", 73501
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"{KEY}"\s*:\s*"{VALUE}"\s*\}}')
# A value of each type but string, for formats that label a value's type.
_EXAMPLES = {"integer": 1, "number": 0.5, "boolean": True, "array": [], "object": {}, "null": None}


def derive(replies: TemplateReplies) -> Format | None:
    """The format that this template seems to write, or None if its calls fit no known shape."""
    opener, _, rest = _written(replies, CALL).partition(FIRST)
    before_second, parallel, last = _written(replies, CALL, SECOND_CALL).partition(SECOND)
    if last.startswith(rest):
        # Some templates forget to end their list of calls when it holds only one.
        rest = last
    found = _JSON_ARGUMENTS.search(rest)
    if found:
        after_name = rest[: found.start()]
        pairs = None
        ending = rest[found.end() :]
    else:
        derived = _derive_pairs(replies, rest)
        if derived is None:
            return None
        after_name, pairs, ending = derived
    closer = ending
    separator = ""
    if parallel:
        between = before_second.removeprefix(opener + FIRST + rest.removesuffix(ending))
        closer = shared_start(between, ending).rstrip()
        separator = between.removeprefix(closer)
        if opener.strip() and separator.strip() == opener.strip():
            # Each call has its own opener, with nothing else between them.
            separator = ""
    spelling = Format(
        head="",
        tails=(),
        opener=opener,
        name_template=NAME + after_name.replace(FIRST, NAME),
        closer=closer.replace(FIRST, NAME),
        pairs=pairs,
        separator=separator,
        terminator=ending.removeprefix(closer),
        single=not parallel,
    )
    return with_patterns(spelling, replies.thinking, replies.answer)


def _derive_pairs(
    replies: TemplateReplies, with_one_pair: str
) -> tuple[str, KeyValueSyntax, str] | None:
    """From what follows the name in a call with one argument, the syntax of key-value pairs.

    It is returned between the text that comes before the pairs and the text that comes after.
    """
    with_no_pair = _after_name(replies, {})
    with_two_pairs = _after_name(replies, {KEY: VALUE, _SECOND_KEY: VALUE})
    to_key, _, rest = with_one_pair.partition(KEY)
    to_value, has_value, from_value = rest.partition(VALUE)
    if not has_value or not with_no_pair or _SECOND_KEY not in with_two_pairs:
        return None
    after_name = shared_start(with_no_pair, to_key)
    ending = with_no_pair.removeprefix(after_name).lstrip()
    before_key = to_key.removeprefix(after_name)
    after = from_value.removesuffix(ending)
    _, closes_with_key, prefix = after.partition(KEY + ">")
    if closes_with_key and after_name.endswith(prefix):
        # Every tag has this prefix, so it belongs to the one that follows it.
        after_name, after = after_name.removesuffix(prefix), after.removesuffix(prefix)
        before_key, ending = prefix + before_key, prefix + ending
    between = with_two_pairs.partition(VALUE)[2].partition(_SECOND_KEY)[0]
    separator = between.removesuffix(before_key).removeprefix(after)
    if not separator.strip():
        separator = ""

    # What comes before a string and not before a number is a quote, or the label of its type.
    to_number = _to_value(replies, _NUMERAL).partition(str(_NUMERAL))[0]
    quote = ""
    kinds: tuple[tuple[str, str], ...] = ()
    if to_value.startswith(to_number):
        quote = to_value.removeprefix(to_number)
        to_value, after = to_number, after.removeprefix(quote)
    else:
        to_value, kinds = _derive_labels(replies, to_value, to_number)
    pairs = KeyValueSyntax(
        before=before_key + NAME + to_value,
        after=_loose_end(after.replace(KEY, NAME)),
        quote=quote,
        separator=separator,
        in_alphabetical_order=_is_sorted(replies),
        kinds=kinds,
        cdata="<![CDATA[" in _to_value(replies, "<&\n"),
    )
    if NAME in pairs.after:
        pairs = replace(pairs, item_key=_item_key(replies, pairs))
    if not quote and not pairs.after:
        return None
    return _loose_end(after_name), pairs, ending


def _derive_labels(
    replies: TemplateReplies, to_string: str, to_number: str
) -> tuple[str, tuple[tuple[str, str], ...]]:
    """The text from a key to its value with KIND for the type's label, and each type's label."""
    start, end = shared_start(to_string, to_number), shared_end(to_string, to_number)
    label = re.compile(rf"{re.escape(start)}(\w+){re.escape(end)}")
    examples = {"string": VALUE} | _EXAMPLES
    found = {kind: label.match(_to_value(replies, value)) for kind, value in examples.items()}
    return start + KIND + end, tuple((kind, match[1]) for kind, match in found.items() if match)


def _item_key(replies: TemplateReplies, pairs: KeyValueSyntax) -> str:
    """The key under which an array's items are written as pairs, if they are."""
    before, _, to_value = map(re.escape, pairs.before.partition(NAME))
    found = re.match(rf"{to_value}\s*{before}(\w+){to_value}{VALUE}", _to_value(replies, [VALUE]))
    return found[1] if found else ""


def _is_sorted(replies: TemplateReplies) -> bool:
    text = _written(replies, (FIRST, {_SECOND_KEY: VALUE, KEY: VALUE}))
    return text.find(KEY) < text.find(_SECOND_KEY)


def _after_name(replies: TemplateReplies, arguments: dict[str, Any]) -> str:
    """What follows the tool's name in a call with these arguments."""
    return _written(replies, (FIRST, arguments)).partition(FIRST)[2]


def _to_value(replies: TemplateReplies, value: Any) -> str:
    """What follows the key in a call whose one argument has this value."""
    return _written(replies, (FIRST, {KEY: value})).partition(KEY)[2]


def _loose_end(text: str) -> str:
    """Make the line breaks after a tag optional. Their number often depends on what follows."""
    stripped = text.rstrip("\n")
    if not stripped or stripped == text:
        return text
    return stripped + OPTIONAL_NEWLINE


def _written(replies: TemplateReplies, *calls: Call) -> str:
    """The text of these calls, with placeholders for their ids and their numbers."""
    text = re.sub(rf"{ID_STEM}\d", CALL_ID, replies.calls(calls))
    return re.sub(r"(?<![\w.])[012](?![\w.])", NUMBER, text)
