"""Ollama's chat messages."""

from msgspec import Raw, Struct
from msgspec.structs import replace

from mlxserve.api.dialects.content import by_content, role
from mlxserve.api.dialects.openai.messages import ChatCall, neutral_calls
from mlxserve.protocol.parts import Part, Source
from mlxserve.protocol.request import Message, ToolCall


class OllamaMessage(Struct):
    """An item of `messages`."""

    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[Raw] | None = None
    tool_calls: list[ChatCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


def image_sources(images: list[Raw] | None, where: str) -> list[Part]:
    """Translate `images`. It is Ollama's only field for a file, so a PDF may be among them."""
    return [
        by_content(Source(f"{where}[{index}]", memoryview(image), is_base64=True))
        for index, image in enumerate(images or [])
    ]


def neutral_messages(listed: list[OllamaMessage]) -> list[Message]:
    """Translate the messages, pairing each tool result with its call.

    Most clients send no ids, so a result answers the first unanswered call of its name.
    """
    messages: list[Message] = []
    unanswered: list[ToolCall] = []
    for index, given in enumerate(listed):
        where = f"messages[{index}]"
        parts = [*image_sources(given.images, f"{where}.images"), given.content or ""]
        message = Message(role(given.role, where), parts, reasoning=given.thinking)
        if message.role == "assistant":
            calls = neutral_calls(given.tool_calls, where)
            unanswered = [
                replace(call, id=call.id or f"call_{index}_{number}")
                for number, call in enumerate(calls)
            ]
            message = replace(message, calls=list(unanswered))
        elif message.role == "tool" and unanswered:
            answered = min(
                unanswered,
                key=lambda call: (call.id != given.tool_call_id, call.name != given.tool_name),
            )
            unanswered.remove(answered)
            message = replace(message, call_id=answered.id)
        messages.append(message)
    return messages
