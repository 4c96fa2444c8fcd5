"""How each family marks its reasoning and its tool calls. The parser and the grammar share these.

A format has patterns for reading, which take what models really write, and one way of writing, for
grammars and for templates that cannot write a call. No pattern may match a text and also a longer
one, or the result would depend on how the reply was split. A match is consumed only up to its group
`next`, if it has one. END matches where the model ended its reply.
"""

import importlib
import json
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx_lm.tool_parsers
from regex import escape

# In a way of writing: the tool's or parameter's name, and a line break that may be left out.
NAME, GAP = "\x01", "\x02"
END = "\x03"
ANY_NAME = r"[^\s<>\[\]{}\"']{1,128}"


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    # Harmony's replies are a series of messages. This is written between the closer and the next,
    joint: str = ""
    # this before the answer,
    answer: str = ""
    # and these patterns match the headers that are dropped.
    headers: tuple[str, ...] = ()

    @property
    def opening(self) -> str:
        return rf"\s*({escape(self.joint)})?{escape(self.opener)}"


_ASSISTANT = r"(<\|start\|>assistant)?"
_REST_OF_HEADER = r"([^<]|<\|(channel|constrain)\|>){0,200}<\|message\|>"
CHANNELS = Thinking(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    joint="<|start|>assistant",
    answer="<|channel|>final<|message|>",
    headers=(r"<\|end\|>", rf"{_ASSISTANT}<\|channel\|>{_REST_OF_HEADER}"),
)
# Each with the string in a template or a vocabulary that gives it away.
THINKING = {
    "<|channel|>": CHANNELS,
    "<channel|>": Thinking("<|channel>thought", "<channel|>"),
    "[/THINK]": Thinking("[THINK]", "[/THINK]"),
    "</seed:think>": Thinking("<seed:think>", "</seed:think>"),
    "</longcat_think>": Thinking("<longcat_think>", "</longcat_think>"),
    "</think>": Thinking("<think>", "</think>"),
}


@dataclass(frozen=True)
class Pairs:
    """Arguments that are written one by one, with their strings unescaped."""

    before: str
    after: str
    quote: str = ""
    joint: str = ""
    in_alphabetical_order: bool = False
    # Patterns for a value's start, with the group `key`, and for its end. Without them, the
    # arguments are read as JSON is.
    opening: str = ""
    closing: str = ""
    # What shows that a value's end was left out, with NAME for any of the tool's parameters.
    unclosed: str = ""


@dataclass(frozen=True)
class Format:
    # Matches from a call's start to its arguments, with NAME in the place of the name.
    head: str
    # What may follow the arguments, in order. Each is optional.
    tails: tuple[str, ...]
    # A call is written as: opener, naming, its arguments, closer.
    opener: str
    naming: str
    closer: str = ""
    pairs: Pairs | None = None
    # The head of a further call, where that differs, and how it and the last one's end are written.
    again: str = ""
    joint: str = ""
    last: str = ""
    # Further ways to write the opener, and further text that only a call may hold.
    other_openers: tuple[str, ...] = ()
    reserved: tuple[str, ...] = ()
    # A call has no marker, so it must be the whole reply and name a tool that was offered.
    bare: bool = False
    # The family makes one call a reply, in the place of an answer.
    single: bool = False
    # For a call that `head` does not match: a pattern with the group `body`, and what reads that.
    whole: str = ""
    read_whole: Callable[[str, Any], Any] | None = None
    # Tokens that end a reply, which not every checkpoint lists.
    endings: tuple[str, ...] = ()

    def write(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        bodies = [
            self.naming.replace(GAP, "\n").replace(NAME, name)
            + self._write_arguments(arguments)
            + self.closer.replace(GAP, "\n")
            for name, arguments in calls
        ]
        return self.opener + (self.joint or "\n" + self.opener).join(bodies) + self.last

    def _write_arguments(self, arguments: dict[str, Any]) -> str:
        if (pairs := self.pairs) is None:
            return json.dumps(arguments, ensure_ascii=False)
        return pairs.joint.join(
            pairs.before.replace(GAP, "\n").replace(NAME, key)
            + (pairs.quote + value + pairs.quote if isinstance(value, str) else json.dumps(value))
            + pairs.after.replace(GAP, "\n")
            for key, value in arguments.items()
        )


# A call in JSON, up to its name.
JSON_START = r'\s*\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*'
_JSON_HEAD = rf'{JSON_START}"{NAME}"\s*,\s*"(arguments|parameters)"\s*:\s*(?P<next>\{{)'
_JSON_TAIL = r'\s*(,\s*"\w+"\s*:\s*"[^"]*"\s*)?\}'
_JSON_NAMING = f'{{"name": "{NAME}", "arguments": '


def _json_between(opener: str, closer: str, whole: str, read: Callable[[str, Any], Any]) -> Format:
    return Format(
        head=escape(opener) + _JSON_HEAD,
        tails=(_JSON_TAIL, rf"[\s}}]*{escape(closer)}"),
        opener=opener,
        naming=GAP + _JSON_NAMING,
        closer=f"}}{GAP}{closer}",
        whole=rf"{escape(opener)}(?P<body>{whole})({escape(closer)}|{END})",
        read_whole=read,
    )


FORMATS = {
    "hermes": _json_between(
        "<tool_call>",
        "</tool_call>",
        r'\s*\{\s*".*?',
        lambda body, _: json.loads(body, strict=False),
    ),
    "qwen-xml": Format(
        # Qwen3-Coder often leaves out the outer tag.
        head=rf"<tool_call>\s*<function={NAME}>|<function={NAME}>\s*(?P<next><parameter=|</function>)",
        tails=(r"\s*</function>", r"\s*</tool_call>"),
        opener="<tool_call>\n<function=",
        other_openers=("<function=",),
        reserved=("<tool_call>",),
        naming=f"{NAME}>\n",
        closer="</function>\n</tool_call>",
        pairs=Pairs(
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
        naming=NAME + GAP,
        closer="</tool_call>",
        pairs=Pairs(
            f"<arg_key>{NAME}</arg_key>{GAP}<arg_value>",
            f"</arg_value>{GAP}",
            opening=r"\s*<arg_key>(?P<key>[^<>\n]+)</arg_key>\s*<arg_value>",
            closing=rf"</arg_value>\s*(?P<next><arg_key>|</tool_call>|{END})",
        ),
        endings=("<|observation|>",),
    ),
    "gemma4": Format(
        head=rf"<\|tool_call>call:{NAME}\s*(?P<next>\{{)",
        tails=(r"[\s}]*<tool_call\|>",),
        opener="<|tool_call>",
        naming=f"call:{NAME}{{",
        closer="}<tool_call|>",
        pairs=Pairs(f"{NAME}:", "", quote='<|"|>', joint=",", in_alphabetical_order=True),
        endings=("<|tool_response>",),
    ),
    "harmony": Format(
        head=rf"{_ASSISTANT}(<\|channel\|>\w+)? to=(functions\.)?{NAME}(?=[ <]){_REST_OF_HEADER}",
        tails=(r"\s*<\|call\|>",),
        opener="<|channel|>commentary to=functions.",
        naming=f"{NAME} <|constrain|>json<|message|>",
        reserved=("<|channel|>", "<|start|>"),
        single=True,
        endings=("<|call|>", "<|return|>"),
    ),
    "mistral": Format(
        head=rf"\[TOOL_CALLS\]\s*{NAME}(\[CALL_ID\]\w+)?(\[ARGS\])?\s*(?P<next>\{{)",
        tails=(),
        opener="[TOOL_CALLS]",
        naming=f"{NAME}[ARGS]",
    ),
    "mistral-list": Format(
        head=r"\[TOOL_CALLS\]\s*\[" + _JSON_HEAD,
        tails=(_JSON_TAIL, r"\s*\]"),
        opener="[TOOL_CALLS][",
        naming=_JSON_NAMING,
        closer="}",
        reserved=("[TOOL_CALLS]",),
        again=r"\s*," + _JSON_HEAD,
        joint=", ",
        last="]",
    ),
    "llama3": Format(
        head=r"(<\|python_tag\|>)?" + _JSON_HEAD,
        tails=(_JSON_TAIL,),
        opener='{"name"',
        naming=f': "{NAME}", "parameters": ',
        closer="}",
        again=r"\s*;?" + _JSON_HEAD,
        reserved=("<|python_tag|>",),
        bare=True,
        single=True,
        endings=("<|eom_id|>",),
    ),
}


def borrowed(sample: str) -> Format | None:
    """One of mlx-lm's parsers, which read a whole call. Under a grammar, its markers hold JSON."""
    for found in pkgutil.iter_modules(mlx_lm.tool_parsers.__path__):
        module = importlib.import_module(f"mlx_lm.tool_parsers.{found.name}")
        opener, closer = module.tool_call_start, module.tool_call_end
        is_ours = any(each.opener.startswith(opener) for each in FORMATS.values())
        if closer and opener in sample and not is_ours:
            return _json_between(opener, closer, ".*?", module.parse_tool_call)
    return None
