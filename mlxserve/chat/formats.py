"""How a family marks its reasoning and its tool calls. The parser and the grammar share these.

The common formats are written out here. Others are derived from a chat template, in `detect/`.

A format has lenient patterns for parsing, which accept what models really write. It also has one
canonical spelling, for grammars and for templates that cannot write a call.

No pattern may match both a text and a longer one, or the result would depend on how the reply was
split. A match is consumed only up to its group `next`, if it has one. END matches where the model
ended its reply.
"""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from regex import escape

from mlxserve.chat.schemas import type_of
from mlxserve.hub.checkpoint.templates import REASONING_TAGS

# Placeholders in the strings below: a tool's or parameter's name, and an optional line break.
NAME, OPTIONAL_NEWLINE = "\x01", "\x02"
END = "\x03"
# A call's id, its number in the reply, and the label of a value's type.
CALL_ID, NUMBER, KIND = "\x04", "\x05", "\x06"
ANY_NAME = r"[^\s<>\[\]{}()\"']{1,128}"
ANY_ID, ANY_NUMBER = "[A-Za-z0-9_.:-]{1,64}", "[0-9]{1,6}"
EXAMPLE_NAME = "[A-Za-z0-9_.-]{1,128}"
# The rest of a JSON text, up to a marker that is outside its strings.
REST_OF_JSON = r'("(\\.|[^"\\])*+"|[^"])*?'
# A marker such as <tool_call> or [TOOL_CALLS].
TAG = re.compile(r"<[^<>\n\x01-\x06]+>|\[/?[A-Z_ ]+\]")


@dataclass(frozen=True)
class ReasoningFormat:
    """The tags around a family's reasoning."""

    opener: str
    closer: str
    # Where a reply is a series of messages, as Harmony's is: what is written between two of them.
    separator: str = ""
    # The header of the answer's message.
    answer: str = ""
    # Patterns for the messages' headers, which are dropped.
    headers: tuple[str, ...] = ()
    # A reply with no reasoning starts with the closer alone.
    lone_closer: bool = False

    @property
    def opening(self) -> str:
        """The pattern that starts reasoning."""
        return rf"\s*({escape(self.separator)})?{escape(self.opener)}"


_ASSISTANT = r"(<\|start\|>assistant)?"
_REST_OF_HEADER = r"([^<]|<\|(channel|constrain)\|>){0,200}<\|message\|>"
HARMONY_CHANNELS = ReasoningFormat(
    *REASONING_TAGS["<|channel|>"],
    separator="<|start|>assistant",
    answer="<|channel|>final<|message|>",
    headers=(r"<\|end\|>", rf"{_ASSISTANT}<\|channel\|>{_REST_OF_HEADER}"),
)
# Keyed by the string that identifies each in a template or a vocabulary.
THINKING = {marker: ReasoningFormat(*tags) for marker, tags in REASONING_TAGS.items()}
THINKING["<|channel|>"] = HARMONY_CHANNELS


@dataclass(frozen=True)
class AnswerFormat:
    """What a family writes around an answer's text, which is dropped."""

    # The opener of an answer comes first. Text beside a call may have another.
    openers: tuple[str, ...] = ()
    closers: tuple[str, ...] = ()
    # The text that ends the reply, where the vocabulary has no token for it.
    end: str = ""


@dataclass(frozen=True)
class KeyValueSyntax:
    """The syntax of arguments that are written as key-value pairs."""

    # What is written before and after each value, and around a string. Only between Python's
    # quotes is a string escaped.
    before: str
    after: str
    quote: str = ""
    separator: str = ""
    in_alphabetical_order: bool = False
    # Patterns for a value's start, with the group `key`, and for an unquoted value's end. Without
    # them, the arguments are read as JSON is.
    opening: str = ""
    closing: str = ""
    # What shows that a value's end was left out, with NAME for any of the tool's parameters.
    unclosed: str = ""
    # The label that stands for KIND, as (JSON schema type, label).
    kinds: tuple[tuple[str, str], ...] = ()
    # If set, objects and arrays are written as pairs too, and this is the key of an array's items.
    item_key: str = ""
    # A string may be wrapped in XML's CDATA.
    cdata: bool = False

    @property
    def escapes(self) -> bool:
        return self.quote in ('"', "'")

    def write(self, pairs: Iterable[tuple[str, Any]]) -> str:
        """Write (key, value) pairs in the canonical spelling."""
        labels = dict(self.kinds)
        return self.separator.join(
            _filled(self.before.replace(KIND, labels.get(type_of(value), "")), key)
            + self._write_value(value)
            + _filled(self.after, key)
            for key, value in pairs
        )

    def _write_value(self, value: Any) -> str:
        if isinstance(value, str) and not self.escapes:
            return self.quote + value + self.quote
        if self.item_key and isinstance(value, dict):
            return self.write(value.items())
        if self.item_key and isinstance(value, list):
            return self.write((self.item_key, item) for item in value)
        return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Format:
    """One family's tool-call markup."""

    # Matches from a call's start to its arguments, with NAME in the place of the name.
    head: str
    # What may follow a call's arguments, in order. Each is optional.
    tails: tuple[str, ...]
    # A call is written as: opener, name_template, its arguments, closer.
    opener: str
    name_template: str
    closer: str = ""
    pairs: KeyValueSyntax | None = None
    # For parallel calls: the head of a later one if it differs, and what goes between and after.
    next_head: str = ""
    separator: str = ""
    terminator: str = ""
    # As `tails`, after the last call.
    last_tails: tuple[str, ...] = ()
    # Other spellings of the opener, and other text that only a call may hold.
    other_openers: tuple[str, ...] = ()
    reserved: tuple[str, ...] = ()
    # A call has no marker, so it must be the whole reply and name a tool that was offered.
    bare: bool = False
    # The family makes at most one call in a reply, instead of an answer.
    single: bool = False
    # For a call that `head` does not match: a pattern with the group `body`, and its parser.
    fallback: str = ""
    parse_fallback: Callable[[str, Any], Any] | None = None
    # Tokens that end a reply, which not every checkpoint lists.
    end_tokens: tuple[str, ...] = ()

    @property
    def marker(self) -> str:
        """What marks a call's start: the opener's first tag, or its words. It may be empty."""
        found = TAG.search(self.opener)
        if found:
            return found[0]
        if self.opener[:1].isalpha():
            return self.opener
        return ""

    @property
    def example_markup(self) -> tuple[str, str] | None:
        """How a call starts and ends when another call's argument quotes it as an example.

        None if the format escapes its strings, so that an example cannot be taken for markup.
        """
        if self.pairs is None or self.pairs.escapes:
            return None
        lead, _, rest = (self.opener + self.name_template).rpartition(NAME)
        rest += self.pairs.before
        # From the tag that has the name, up to the next thing that differs between calls.
        tag = re.search(r"<[^<\x01-\x06]*\Z", lead)
        rest = re.split(f"[{NAME}{CALL_ID}{NUMBER}{KIND}]", rest)[0].rstrip(OPTIONAL_NEWLINE)
        end = re.search(r"<[^\n\x01-\x06]+", self.closer)
        if not (tag and rest and end):
            return None
        return tag[0] + NAME + rest, end[0]

    def write(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        """Write (name, arguments) calls in the canonical spelling."""
        written = []
        for number, (name, arguments) in enumerate(calls):
            lead = self.opener
            if number > 0:
                lead = self.separator or "\n" + self.opener
            written.append(_filled(lead + self.name_template, name, number))
            if self.pairs:
                written.append(self.pairs.write(arguments.items()))
            else:
                written.append(json.dumps(arguments, ensure_ascii=False))
            written.append(_filled(self.closer, name, number))
        return "".join(written) + self.terminator


def _filled(text: str, name: str, number: int = 0) -> str:
    fillers = {OPTIONAL_NEWLINE: "\n", NAME: name, NUMBER: str(number), CALL_ID: f"call_{number}"}
    return text.translate(str.maketrans(fillers))


# A call in JSON, up to its name.
JSON_START = r'\s*\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*'
_JSON_HEAD = rf'{JSON_START}"{NAME}"\s*,\s*"(arguments|parameters)"\s*:\s*(?P<next>\{{)'
_JSON_TAIL = r'\s*(,\s*"\w+"\s*:\s*"[^"]*"\s*)?\}'
_JSON_NAME_TEMPLATE = f'{{"name": "{NAME}", "arguments": '


def json_between(
    opener: str, closer: str, fallback: str, parse: Callable[[str, Any], Any]
) -> Format:
    """A format whose calls are JSON objects between two tags."""
    return Format(
        head=escape(opener) + _JSON_HEAD,
        tails=(_JSON_TAIL, rf"[\s}}]*{escape(closer)}"),
        opener=opener,
        name_template=OPTIONAL_NEWLINE + _JSON_NAME_TEMPLATE,
        closer=f"}}{OPTIONAL_NEWLINE}{closer}",
        fallback=rf"{escape(opener)}(?P<body>{fallback})({escape(closer)}|{END})",
        parse_fallback=parse,
    )


FORMATS = {
    "hermes": json_between(
        "<tool_call>",
        "</tool_call>",
        rf'\s*\{{\s*(?="){REST_OF_JSON}',
        lambda body, _: json.loads(body, strict=False),
    ),
    "qwen-xml": Format(
        # Qwen3-Coder often leaves out the outer tag.
        head=rf"<tool_call>\s*<function={NAME}>|<function={NAME}>\s*(?P<next><parameter=|</function>)",
        tails=(r"\s*</function>", r"\s*</tool_call>"),
        opener="<tool_call>\n<function=",
        other_openers=("<function=",),
        reserved=("<tool_call>",),
        name_template=f"{NAME}>\n",
        closer="</function>\n</tool_call>",
        pairs=KeyValueSyntax(
            f"<parameter={NAME}>\n",
            "\n</parameter>\n",
            opening=r"\s*<parameter=(?P<key>[^<>\n]+)>(\n|(?P<next>[^\n]))",
            closing=rf"\n?</parameter>\s*(?P<next><parameter=|</function>|</tool_call>|{END})",
            unclosed=rf"(?P<next>\n<parameter={NAME}>|\n</function>\s*(</tool_call>|{END}))",
        ),
    ),
    "glm": Format(
        head=rf"<tool_call>\s*{NAME}\s*(?P<next><arg_key>|</tool_call>)",
        tails=(r"\s*</tool_call>",),
        opener="<tool_call>",
        name_template=NAME + OPTIONAL_NEWLINE,
        closer="</tool_call>",
        pairs=KeyValueSyntax(
            f"<arg_key>{NAME}</arg_key>{OPTIONAL_NEWLINE}<arg_value>",
            f"</arg_value>{OPTIONAL_NEWLINE}",
            opening=r"\s*<arg_key>(?P<key>[^<>\n]+)</arg_key>\s*<arg_value>",
            closing=rf"</arg_value>\s*(?P<next><arg_key>|</tool_call>|{END})",
        ),
        end_tokens=("<|observation|>",),
    ),
    "gemma4": Format(
        head=rf"<\|tool_call>call:{NAME}\s*(?P<next>\{{)",
        tails=(r"[\s}]*<tool_call\|>",),
        opener="<|tool_call>",
        name_template=f"call:{NAME}{{",
        closer="}<tool_call|>",
        pairs=KeyValueSyntax(
            f"{NAME}:", "", quote='<|"|>', separator=",", in_alphabetical_order=True
        ),
        end_tokens=("<|tool_response>",),
    ),
    "harmony": Format(
        head=rf"{_ASSISTANT}(<\|channel\|>\w+)? to=(functions\.)?{NAME}(?=[ <]){_REST_OF_HEADER}",
        tails=(r"\s*<\|call\|>",),
        opener="<|channel|>commentary to=functions.",
        name_template=f"{NAME} <|constrain|>json<|message|>",
        reserved=("<|channel|>", "<|start|>"),
        single=True,
        end_tokens=("<|call|>", "<|return|>"),
    ),
    "mistral": Format(
        head=rf"\[TOOL_CALLS\]\s*{NAME}(\[CALL_ID\]\w+)?(\[ARGS\])?\s*(?P<next>\{{)",
        tails=(),
        opener="[TOOL_CALLS]",
        name_template=f"{NAME}[ARGS]",
    ),
    "mistral-list": Format(
        head=r"\[TOOL_CALLS\]\s*\[" + _JSON_HEAD,
        tails=(_JSON_TAIL,),
        opener="[TOOL_CALLS][",
        name_template=_JSON_NAME_TEMPLATE,
        closer="}",
        reserved=("[TOOL_CALLS]",),
        next_head=r"\s*," + _JSON_HEAD,
        separator=", ",
        terminator="]",
        last_tails=(r"\s*\]",),
    ),
    "llama3": Format(
        head=r"(<\|python_tag\|>)?" + _JSON_HEAD,
        tails=(_JSON_TAIL,),
        opener='{"name"',
        name_template=f': "{NAME}", "parameters": ',
        closer="}",
        next_head=r"\s*;?" + _JSON_HEAD,
        reserved=("<|python_tag|>",),
        bare=True,
        single=True,
        end_tokens=("<|eom_id|>",),
    ),
    "lfm2": Format(
        head=rf"<\|tool_call_start\|>\s*\[?\s*{NAME}\(",
        tails=(r"[\s,]*\)",),
        opener="<|tool_call_start|>[",
        name_template=f"{NAME}(",
        closer=")",
        pairs=KeyValueSyntax(
            f"{NAME}=", "", quote='"', separator=", ", opening=r"[\s,]*(?P<key>[\w.$-]+)\s*="
        ),
        reserved=("<|tool_call_start|>",),
        next_head=rf"\s*,\s*{NAME}\(",
        separator=", ",
        terminator="]<|tool_call_end|>",
        last_tails=(r"[\s,]*\]", r"\s*<\|tool_call_end\|>"),
    ),
}
