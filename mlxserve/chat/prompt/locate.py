"""Finds which message a position in a rendered prompt belongs to.

A template says nothing of where it puts a message, so each one's text is looked for in turn.
"""

import json
import re
from typing import NamedTuple

from mlxserve.chat.prompt.builder import PreparedPrompt, PromptBuilder
from mlxserve.protocol.request import ChatPrompt, Message

# Of a text that the template has rewritten, as by dropping its reasoning, the end is looked for.
_END_CHARACTERS = 40
_SPACE = re.compile(r"\s*")
# A message's text is followed by the end of a line, or by markup.
_MESSAGE_END = r'(?="?[ \t]*(?:[\r\n<\[]|\Z))'
# A processor puts at most this many tokens of its own before a picture's placeholders.
_MEDIA_OPENING_TOKENS = 3


class _Span(NamedTuple):
    start: int
    end: int


def message_of_token(
    prompt: ChatPrompt, prepared: PreparedPrompt, builder: PromptBuilder, position: int
) -> int | None:
    """The index of the message that has this token of the prompt, or None for the list of tools."""
    if prepared.media:
        for placement, index in zip(prepared.media, builder.media_messages(prompt), strict=False):
            if placement.start - _MEDIA_OPENING_TOKENS <= position <= placement.end:
                return index
    tokenizer = builder.tokenizer
    offset = len(tokenizer.decode(prepared.tokens[:position]))
    return message_at(prompt, tokenizer.decode(prepared.tokens), offset)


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
    texts = [part.strip() for part in message.parts if isinstance(part, str) and part.strip()]
    last = _find_last_text(texts[-1], text, cursor) if texts else None
    if last is None:
        return None
    start = last.start
    for part in reversed(texts[:-1]):
        found = text.rfind(part, cursor, start)
        if found >= 0:
            start = found
    # A token may begin with the space before its word.
    start = cursor + len(text[cursor:start].rstrip())
    space = _SPACE.match(text, last.end)
    assert space
    return _Span(start, space.end())


def _find_last_text(part: str, text: str, cursor: int) -> _Span | None:
    # Some templates write a tool's result as a JSON string.
    for form in (part, json.dumps(part, ensure_ascii=False)[1:-1], part[-_END_CHARACTERS:]):
        start = text.find(form, cursor)
        if start < 0:
            continue
        if len(part) < _END_CHARACTERS:
            start = _standing_alone(form, text, start)
        return _Span(start, start + len(form))
    return None


def _standing_alone(short: str, text: str, first: int) -> int:
    """Where a short text ends a message, since the tools or a call may have "hi" or "1" too."""
    for found in re.compile(re.escape(short) + _MESSAGE_END).finditer(text, first):
        if not text[found.start() - 1].isalnum():
            return found.start()
    return first


def _lists_tools(prompt: ChatPrompt, index: int, between: str) -> bool:
    """Whether the text just before a message is the list of tools. Later, a name is a call's."""
    if any(message.role == "assistant" for message in prompt.messages[: index + 1]):
        return False
    listed = [tool.name for tool in prompt.tools.offered if not tool.deferred]
    return bool(listed) and all(name in between for name in listed)
