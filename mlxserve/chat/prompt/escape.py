"""Keeps a special token that is typed in a message as plain text, against prompt injection.

MARK is inserted after its first character. The template carries the mark along, and the prompt is
then tokenized in the pieces between marks. A prompt with nothing to escape is unchanged.
"""

import json
import re
import secrets
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from mlxserve.chat.prompt.rewrite import arguments_of
from mlxserve.protocol.parts import Part
from mlxserve.protocol.request import ChatPrompt, Message, Tool, ToolCall

# Random, so that no client can write it. Digits, so that no template filter changes it.
MARK = f"0{secrets.randbelow(10**24):024}0"


class ControlTokenEscaper:
    """Marks the control tokens in every string of a chat prompt."""

    def __init__(self, controls: Iterable[str]) -> None:
        # Some vocabularies have thousands.
        by_start: defaultdict[str, list[str]] = defaultdict(list)
        for control in controls:
            if len(control) > 1:
                by_start[control[:2]].append(control)
        self._by_start = {start: tuple(group) for start, group in by_start.items()}
        starts = "|".join(f"{re.escape(start[0])}(?={re.escape(start[1])})" for start in by_start)
        self._starts = re.compile(starts or "(?!)")

    def prompt(self, prompt: ChatPrompt) -> ChatPrompt:
        offered = list(map(self._tool, prompt.tools.offered))
        tools = replace(prompt.tools, offered=offered, missing=self._value(prompt.tools.missing))
        return replace(prompt, messages=list(map(self._message, prompt.messages)), tools=tools)

    def _message(self, message: Message) -> Message:
        parts: list[Part] = []
        # Joined first, or a token that is split between two parts would come together again.
        for is_text, run in groupby(message.parts, lambda part: isinstance(part, str)):
            if is_text:
                parts.append(self._value("".join(map(str, run))))
            else:
                parts += run
        fields = ("name", "reasoning", "call_id")
        texts = {field: self._value(getattr(message, field)) for field in fields}
        return replace(message, parts=parts, calls=list(map(self._call, message.calls)), **texts)

    def _call(self, call: ToolCall) -> ToolCall:
        """Escape a call's arguments after decoding them, since JSON can hide any character."""
        arguments = json.dumps(self._value(arguments_of(call)))
        return ToolCall(self._value(call.id), self._value(call.name), arguments)

    def _tool(self, tool: Tool) -> Tool:
        description, parameters = self._value([tool.description, tool.parameters])
        return replace(tool, description=description, parameters=parameters)

    def _value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._value(key): self._value(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._value, value))
        if isinstance(value, str):
            return self._starts.sub(self._insert_mark, value)
        return value

    def _insert_mark(self, found: re.Match[str]) -> str:
        text, at = found.string, found.start()
        controls = self._by_start[text[at : at + 2]]
        if text.startswith(controls, at):
            return found[0] + MARK
        return found[0]
