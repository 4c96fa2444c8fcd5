"""The Responses API's input items, and their translation to neutral messages."""

import json
from typing import Any, Literal

from msgspec import Raw, Struct
from msgspec.structs import replace

from mlxserve.api.options import paragraphs, required, tool_call, unsupported
from mlxserve.core.parts import Part, Source
from mlxserve.core.request import Message


class ItemContent(Struct):
    """A part of an item's content."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Raw = Raw()
    detail: str | None = None

    def neutral(self, where: str) -> Part:
        if self.type == "input_image":
            if bytes(memoryview(self.image_url)[:1]) != b'"':
                raise required(f"{where}.image_url")
            # A copy, since a conversation that is stored must not keep each whole body alive.
            return Source(where, memoryview(self.image_url.copy()), low_detail=self.detail == "low")
        if self.type != "refusal" and not self.type.endswith("text"):
            raise unsupported(
                where, f": only text and pictures are, and this is {self.type[:200]!r}"
            )
        if (text := self.refusal if self.type == "refusal" else self.text) is None:
            raise required(f"{where}.text")
        return text


Contents = str | list[ItemContent] | None


class InputItem(Struct):
    """An item of `input`. It has the fields of every type of item."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Contents = None
    summary: list[ItemContent] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[ItemContent] | dict[str, Any] | None = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or (
            self.type is None and not self.role and bool(self.id)
        )


def extend(messages: list[Message], item: InputItem, where: str) -> None:
    """Add an item to the messages.

    An assistant's turn comes as several items (reasoning, text and each call), which are merged.
    """
    match item.type or "message":
        case "message" if item.role is None:
            raise required(f"{where}.role")
        case "message" if item.role and item.role != "assistant":
            if item.content is None:
                raise required(f"{where}.content")
            messages.append(Message(item.role, _parts(item.content, f"{where}.content")))
        case "message":
            parts = _parts(item.content, f"{where}.content")
            turn = _pop_assistant_turn(messages, unless_has_text=True)
            messages.append(replace(turn, parts=paragraphs([*turn.parts, *parts])))
        case "reasoning":
            parts = _parts(item.content or item.summary, f"{where}.content")
            if text := "".join(part for part in parts if isinstance(part, str)):
                messages.append(Message("assistant", [], reasoning=text))
        case "function_call" | "custom_tool_call":
            given = (
                {"input": item.input or ""} if item.type == "custom_tool_call" else item.arguments
            )
            call = tool_call(item.call_id, item.name, given)
            turn = _pop_assistant_turn(messages, unless_has_text=False)
            messages.append(replace(turn, calls=[*turn.calls, call]))
        case "function_call_output" | "custom_tool_call_output":
            output = json.dumps(item.output) if isinstance(item.output, dict) else item.output
            messages.append(
                Message("tool", _parts(output, f"{where}.output"), call_id=item.call_id)
            )
        # The calls and results of OpenAI's hosted tools are skipped.
        case kind if not kind.endswith(("_call", "_call_output")):
            raise unsupported(where, f": it is an item of the type {kind[:200]!r}")


def _pop_assistant_turn(messages: list[Message], unless_has_text: bool) -> Message:
    """Remove and return the assistant message that the next item continues, or else a new one."""
    last = messages[-1] if messages else None
    if last and last.role == "assistant" and (last.calls or not (unless_has_text and last.parts)):
        return messages.pop()
    return Message("assistant", [])


def _parts(content: Contents, where: str) -> list[Part]:
    if isinstance(content, list):
        return paragraphs([part.neutral(f"{where}[{index}]") for index, part in enumerate(content)])
    return [content or ""]
