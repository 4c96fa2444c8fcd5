"""Chooses a template's tool format: the first that reads back the calls which it writes."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain

from mlxserve.chat import schemas
from mlxserve.chat.detect.derive import derive
from mlxserve.chat.detect.libraries import library_formats
from mlxserve.chat.detect.probe import FIRST, KEY, SECOND, VALUE, Call
from mlxserve.chat.detect.replies import TemplateReplies
from mlxserve.chat.formats import FORMATS, Format
from mlxserve.chat.output.parser import Markup, OutputParser
from mlxserve.models.tokenizer import Tokenizer
from mlxserve.protocol.events import CallDelta, CallStarted
from mlxserve.protocol.request import Tool, Tools

_ARGUMENTS = {KEY: VALUE, "probe_b": 12}
_CALLS: list[Call] = [(FIRST, _ARGUMENTS), (SECOND, {})]
_SCHEMA = {
    "properties": {key: {"type": schemas.type_of(value)} for key, value in _ARGUMENTS.items()}
}
_TOOLS = Tools([Tool("", name, "", _SCHEMA) for name in (FIRST, SECOND)])


def written_format(replies: TemplateReplies, tokenizer: Tokenizer) -> Format | None:
    """The format of the calls that a template writes, or None if none reads them back.

    One described by hand comes first, since it also knows the mistakes that its models make.
    """
    samples: list[tuple[Sequence[Call], str]] = [(_CALLS[:1], replies.calls(_CALLS[:1]))]
    if not samples[0][1]:
        return None
    if SECOND in (parallel := replies.calls(_CALLS)):
        samples.append((_CALLS, parallel))

    def candidates() -> Iterator[Format | None]:
        yield from FORMATS.values()
        yield derive(replies)
        yield from library_formats(tokenizer.response_template)

    for format in filter(None, candidates()):
        if all(_reads_back(format, calls, text) for calls, text in samples):
            return format
    return None


def mentioned_format(prompt: str, tokenizer: Tokenizer) -> Format | None:
    """For a template that lists tools and writes no calls, the format that its model seems to use.

    The evidence is a marker in the template's instructions, or else in the vocabulary.
    """
    for formats in (FORMATS.values(), library_formats(tokenizer.response_template)):
        marked = [format for format in formats if format.marker]
        in_prompt = (format for format in marked if format.marker in prompt)
        in_vocabulary = (format for format in marked if tokenizer.find(format.marker) is not None)
        if found := next(chain(in_prompt, in_vocabulary), None):
            return found
    return None


def _reads_back(format: Format, calls: Sequence[Call], text: str) -> bool:
    """Whether parsing this text gives exactly these calls, with no text left over."""
    read: list[tuple[str, str]] = []
    for event in OutputParser(Markup(format=format, tools=_TOOLS)).feed(text, final=True):
        if isinstance(event, CallStarted):
            read.append((event.name, ""))
        elif isinstance(event, CallDelta):
            read[-1] = (read[-1][0], event.text)
        else:
            return False
    return [(name, json.loads(arguments)) for name, arguments in read] == list(calls)
