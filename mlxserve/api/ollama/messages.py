"""Ollama's chat messages."""

from typing import Literal

from msgspec import Raw, Struct
from msgspec.structs import replace

from mlxserve.api.openai.messages import ChatCall
from mlxserve.core.parts import Part, Source
from mlxserve.core.request import Message, ToolCall


class OllamaMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    thinking: str | None = None
    images: list[Raw] | None = None
    tool_calls: list[ChatCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


def pictures(images: list[Raw] | None, where: str) -> list[Part]:
    return [
        Source(f"{where}[{n}]", memoryview(each), is_base64=True)
        for n, each in enumerate(images or [])
    ]


def neutral_messages(listed: list[OllamaMessage]) -> list[Message]:
    """Most clients send no ids, so a result answers the first open call of its name."""
    messages: list[Message] = []
    unanswered: list[ToolCall] = []
    for n, each in enumerate(listed):
        parts = [*pictures(each.images, f"messages[{n}].images"), each.content or ""]
        message = Message(each.role, parts, reasoning=each.thinking)
        if each.role == "assistant":
            calls = (call.neutral() for call in each.tool_calls or [])
            unanswered = [replace(c, id=c.id or f"call_{n}_{k}") for k, c in enumerate(calls)]
            message = replace(message, calls=list(unanswered))
        elif each.role == "tool" and unanswered:
            call = min(
                unanswered, key=lambda c: (c.id != each.tool_call_id, c.name != each.tool_name)
            )
            unanswered.remove(call)
            message = replace(message, call_id=call.id)
        messages.append(message)
    return messages
