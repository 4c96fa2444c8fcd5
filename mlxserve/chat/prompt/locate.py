"""Finds which message a position in a rendered prompt belongs to.

A template says nothing of where it puts a message, so each one's text is looked for in turn.
"""

import json
import re
from typing import NamedTuple

from mlxserve.protocol.request import ChatPrompt, Message

# Of a text that the template has rewritten, as by dropping its reasoning, the end is looked for.
_END_CHARACTERS = 40
_SPACE = re.compile(r"\s*")


class _Span(NamedTuple):
    start: int
    end: int


def message_at(prompt: ChatPrompt, text: str, offset: int) -> int | None:
    """The index of the message at this offset of the prompt's text, or None for the list of tools.

    A message has the markup and the reasoning before its text, and its tool calls after it.
    """
    cursor = 0
    # The message that has whatever comes before the next text, unless that is the next message.
    unended: int | None = None
    for index, message in enumerate(prompt.messages):
        span = _find_message(message, text, cursor)
        if span is None:
            if unended is None:
                unended = index
            continue
        if offset < span.start:
            if _lists_tools(prompt, index, text[cursor : span.start]):
                return None
            return index if unended is None else unended
        if offset <= span.end:
            return index
        cursor = span.end
        ends_in_text = not message.calls and isinstance(message.parts[-1], str)
        unended = None if ends_in_text else index
    return len(prompt.messages) - 1 if unended is None else unended


def _find_message(message: Message, text: str, cursor: int) -> _Span | None:
    """Where a message's texts are, from the start of the first to the end of the last."""
    spans = []
    for part in message.parts:
        if isinstance(part, str) and (span := _find(part.strip(), text, cursor)):
            spans.append(span)
            cursor = span.end
    return _Span(spans[0].start, spans[-1].end) if spans else None


def _find(part: str, text: str, cursor: int) -> _Span | None:
    if not part:
        return None
    # Some templates write a tool's result as a JSON string.
    for form in (part, json.dumps(part, ensure_ascii=False)[1:-1], part[-_END_CHARACTERS:]):
        start = text.find(form, cursor)
        if start >= 0:
            space = _SPACE.match(text, start + len(form))
            assert space
            return _Span(start, space.end())
    return None


def _lists_tools(prompt: ChatPrompt, index: int, between: str) -> bool:
    """Whether the text just before a message is the list of tools. Later, a name is a call's."""
    if any(message.role == "assistant" for message in prompt.messages[: index + 1]):
        return False
    listed = [tool.name for tool in prompt.tools.offered if not tool.deferred]
    return bool(listed) and all(name in between for name in listed)
