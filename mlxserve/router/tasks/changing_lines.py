"""Drops the lines of a system prompt that an agent changes with every request.

They come before the whole conversation, so each would end the cached prefix there. They are meant
for Anthropic's servers, but a proxy carries them into any dialect.
"""

import itertools
import re

from msgspec.structs import replace

from mlxserve.protocol.notices import notify
from mlxserve.protocol.parts import Part
from mlxserve.protocol.request import ChatPrompt, Message, Prompt, Request

_BILLING = "x-anthropic-billing-header:"
_COUNTER = "<total_tokens>"
_LINE = rf"(?:{_BILLING}.*|{_COUNTER}[\d,]+ tokens left</total_tokens>)$"
# Each goes with the line breaks that joined it to the rest.
_CHANGING = re.compile(rf"\A(?:{_LINE}\n{{0,2}})+|\n\n?{_LINE}", re.MULTILINE)


def without_changing_lines(request: Request) -> Request:
    """Return the request without such lines in the system messages that open a chat."""
    return replace(request, prompts=list(map(_steady_prompt, request.prompts)))


def _steady_prompt(prompt: Prompt) -> Prompt:
    if not isinstance(prompt, ChatPrompt):
        return prompt
    # A later system message keeps its place in every turn, and so costs nothing.
    leading = list(itertools.takewhile(_is_instruction, prompt.messages))
    kept = []
    for message in leading:
        parts = _steady_parts(message.parts)
        if any(parts) or parts == message.parts:
            kept.append(replace(message, parts=parts))
    messages = kept + prompt.messages[len(leading) :]
    return replace(prompt, messages=messages) if messages else prompt


def _is_instruction(message: Message) -> bool:
    return message.role in ("system", "developer")


def _steady_parts(parts: list[Part]) -> list[Part]:
    kept: list[Part] = []
    drops_next_gap = False
    for part in parts:
        if drops_next_gap and part == "\n\n":
            continue
        drops_next_gap = False
        if not isinstance(part, str) or not (_BILLING in part or _COUNTER in part):
            kept.append(part)
            continue
        text = _CHANGING.sub("", part)
        if text.count(_COUNTER) < part.count(_COUNTER):
            notify("left out the system prompt's token counter, which would defeat the cache")
        # If a whole block is dropped, so is the blank line that a dialect put beside it.
        if text:
            kept.append(text)
        elif kept[-1:] == ["\n\n"]:
            kept.pop()
        else:
            drops_next_gap = not kept
    return kept
