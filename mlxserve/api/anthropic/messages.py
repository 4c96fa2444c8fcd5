"""Anthropic's messages and content blocks, and their translation to neutral messages."""

import json
from typing import Any, Literal

from msgspec import Raw, Struct

from mlxserve.api.http import decode
from mlxserve.api.options import paragraphs, required, unsupported
from mlxserve.core.parts import Part, Source
from mlxserve.core.request import Message, Tool, ToolCall

# Claude Code opens its system prompt with this line. It differs each time, and would end the
# cached prefix there.
_BILLING = "x-anthropic-billing-header:"
# Block types that only Anthropic's own servers can read, or have run.
_SKIPPED = ("redacted_thinking", "server_tool_use", "_tool_result", "tool_removal")


class BlockSource(Struct):
    """Where an image's or a document's content is."""

    type: str
    data: Raw = Raw()
    url: Raw = Raw()
    content: "str | list[Block] | None" = None


class ToolReference(Struct):
    """Names a deferred tool."""

    name: str = ""


class Block(Struct):
    """A content block. It has the fields of every type of block."""

    type: str
    text: str | None = None
    thinking: str = ""
    source: BlockSource | str | None = None
    title: str | None = None
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: "str | list[Block] | dict[str, Any] | None" = None
    is_error: bool | None = None
    tool_name: str = ""
    tool: ToolReference | None = None


class AnthropicMessage(Struct):
    """An item of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class MessageTranslator:
    """Translates one request's messages, given the tools that they may refer to."""

    def __init__(self, tools: list[Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools}

    def system(self, content: str | list[Block] | None) -> list[Message]:
        """Translate the system prompt, less Claude Code's billing line."""
        parts = [
            part.partition("\n")[2] if isinstance(part, str) and part.startswith(_BILLING) else part
            for part in self._parts(content, "system")
        ]
        return [Message("system", paragraphs(parts))] if any(parts) else []

    def message(self, turn: AnthropicMessage, where: str) -> list[Message]:
        """Translate a message. Its tool results become messages of their own, ahead of the rest."""
        if isinstance(turn.content, str):
            return [Message(turn.role, [turn.content])]
        results, calls, thoughts = [], [], []
        parts: list[Part] = []
        for number, block in enumerate(turn.content):
            place = f"{where}.content[{number}]"
            if block.type == "tool_result":
                result = paragraphs(self._parts(_without_pdfs(block.content), f"{place}.content"))
                result[:0] = ["Error: "] if block.is_error else []
                results.append(Message("tool", result, call_id=block.tool_use_id))
            elif block.type == "tool_use" and turn.role == "assistant":
                calls.append(ToolCall(block.id, block.name, json.dumps(block.input)))
            elif block.type == "thinking":
                thoughts.append(block.thinking)
            else:
                parts += self._part(block, place)
        if results and not parts and not calls:
            return results
        reasoning = "\n\n".join(thoughts) or None
        return [*results, Message(turn.role, paragraphs(parts), None, reasoning, calls)]

    def _parts(self, content: str | list[Block] | dict[str, Any] | None, where: str) -> list[Part]:
        if isinstance(content, list):
            return [
                part
                for index, block in enumerate(content)
                for part in self._part(block, f"{where}[{index}]")
            ]
        return [
            json.dumps(content, ensure_ascii=False) if isinstance(content, dict) else content or ""
        ]

    def _part(self, block: Block, where: str) -> list[Part]:
        source = block.source
        match block.type:
            case "text" if block.text is None:
                raise required(f"{where}.text")
            case "text":
                return [block.text or ""]
            case "image" | "document" if isinstance(source, BlockSource):
                return [block.title or "", *self._source(block.type, source, where)]
            case "image" | "document":
                raise required(f"{where}.source")
            case "search_result":
                named = [block.title or "", source if isinstance(source, str) else ""]
                return [*named, *self._parts(block.content, f"{where}.content")]
            case "tool_reference" | "tool_addition":
                return self._describe_tool(block.tool.name if block.tool else block.tool_name)
            case kind if kind.endswith(_SKIPPED):
                return []
        raise unsupported(where, f": it is a block of the type {block.type[:200]!r}")

    def _source(self, kind: str, source: BlockSource, where: str) -> list[Part]:
        match kind, source.type:
            case "image", "base64" if source.data:
                return [Source(where, memoryview(source.data), is_base64=True)]
            case "image", "url" if source.url:
                return [Source(where, memoryview(source.url))]
            case "document", "text" if bytes(source.data).startswith(b'"'):
                return [decode(bytes(source.data), str)]
            case "document", "content":
                return self._parts(source.content, f"{where}.source.content")
        detail = ": a picture needs base64 `data` or a `url`, and a document needs text"
        raise unsupported(f"{where}.source", detail)

    def _describe_tool(self, name: str) -> list[Part]:
        """Describe a deferred tool where it is referred to, so the prompt's prefix stays cached."""
        if (tool := self._tools.get(name)) is None:
            return [f"There is no tool named {name}."]
        definition = {"name": name, "description": tool.description, "parameters": tool.parameters}
        return [f"You can now call this tool:\n{json.dumps(definition, ensure_ascii=False)}"]


def _without_pdfs(content: Any) -> Any:
    """Replace a tool result's unreadable documents with a note.

    An agent sends the result with every later turn, so refusing it would end the session.
    """

    def readable(block: Block) -> Block:
        kind = block.source.type if isinstance(block.source, BlockSource) else None
        if block.type == "document" and kind not in ("text", "content"):
            return Block("text", "[A document was left out: you can read only plain text.]")
        return block

    return list(map(readable, content)) if isinstance(content, list) else content
