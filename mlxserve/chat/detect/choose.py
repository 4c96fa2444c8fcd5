"""Chooses a template's tool format: the first that reads back the calls which it writes."""

import json
from collections.abc import Iterator, Sequence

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

    Those in `FORMATS` come first, since they also accept the mistakes that their models make.
    """
    single = replies.calls(_CALLS[:1])
    if not single:
        return None
    samples = [(_CALLS[:1], single)]
    parallel = replies.calls(_CALLS)
    if SECOND in parallel:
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
        for format in marked:
            if format.marker in prompt:
                return format
        for format in marked:
            if tokenizer.find(format.marker) is not None:
                return format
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
