"""Anthropic's messages and content blocks, and their translation to neutral messages."""

import json
from typing import Any, Literal, get_args

from msgspec import UNSET, Struct

from mlxserve.api.dialects import options
from mlxserve.api.dialects.content import (
    SUMMARY_HEADING,
    History,
    Undecoded,
    added_tool,
    by_content,
    is_string,
    removed_tool,
    role,
    uploaded_file,
    with_tools,
)
from mlxserve.api.dialects.options import Schema, paragraphs, required
from mlxserve.api.server.decoding import decode
from mlxserve.protocol.parts import Kind, Part, Source
from mlxserve.protocol.request import Message, Role, Tool, ToolCall
from mlxserve.router.tasks.earlier_media import left_out

BlockType = Literal[
    "text",
    "image",
    "document",
    "search_result",
    "thinking",
    "tool_use",
    "tool_result",
    "tool_reference",
    "tool_addition",
    "tool_removal",
    "compaction",
    "browser_state",
    "left_out",
]
MESSAGES_HISTORY = History(
    lists={"messages": None, "system": frozenset(get_args(BlockType))},
    blocks=frozenset(get_args(BlockType)),
    # What Anthropic's servers did, as opposed to what they found.
    silent=frozenset(
        {
            "redacted_thinking",
            "server_tool_use",
            "mcp_tool_use",
            "mcp_tool_listing",
            "tool_search_tool_result",
            "fallback",
        }
    ),
)


class ClientTool(Struct):
    """An item of `tools`."""

    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Schema | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    @property
    def is_search(self) -> bool:
        """Whether it is Anthropic's search among the other tools."""
        return (self.type or "").startswith("tool_search")

    def neutral(self, where: str, deferred: bool) -> list[Tool]:
        """Translate the tool. One of Anthropic's own has no schema, and gives an empty list."""
        if self.type not in (None, "custom"):
            return []
        field = f"{where}.input_schema"
        schema = self.input_schema
        return [options.tool(field, self.name, self.description, schema, self.strict, deferred)]


class BlockSource(Struct):
    """Where an image's or a document's content is."""

    type: str
    data: Undecoded = UNSET
    url: Undecoded = UNSET
    content: "str | list[Block] | None" = None


class ToolReference(Struct):
    """Names a tool that is added or removed, or defines a new one."""

    name: str = ""
    definition: ClientTool | None = None


class Block(Struct):
    """A content block. It has the fields of every type of block."""

    type: BlockType
    text: str | None = None
    thinking: str = ""
    source: BlockSource | str | None = None
    title: str | None = None
    context: str | None = None
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: "str | list[Block] | dict[str, Any] | None" = None
    is_error: bool | None = None
    tool_name: str = ""
    tool: ToolReference | None = None
    tool_changes: "list[Block] | None" = None
    tabs: Any = None
    state_changes: Any = None


class AnthropicMessage(Struct):
    """An item of `messages`."""

    role: str
    content: str | list[Block]
    clear_at: str | None = None


class MessageTranslator:
    """Translates one request's messages. `tools` starts as its tools, and gains those they add."""

    def __init__(self, tools: list[Tool]) -> None:
        self.tools = list(tools)

    def system(self, content: str | list[Block] | None) -> list[Message]:
        """Translate the system prompt."""
        parts = self._parts(content, "system")
        return [Message("system", paragraphs(parts))] if any(parts) else []

    def conversation(self, turns: list[AnthropicMessage]) -> list[Message]:
        """Translate the messages. A compaction block's summary replaces all that came before it."""
        user_turns = [number for number, turn in enumerate(turns) if turn.role.lower() == "user"]
        last_user_turn = max(user_turns, default=0)
        messages: list[Message] = []
        for number, turn in enumerate(turns):
            if turn.clear_at == "next_user_message" and number < last_user_turn:
                continue
            where = f"messages[{number}]"
            speaker = role(turn.role, where, ("user", "assistant", "system"))
            if isinstance(turn.content, str):
                messages.append(Message(speaker, [turn.content]))
                continue
            blocks: dict[str, Block] = {}
            for index, block in enumerate(turn.content):
                place = f"{where}.content[{index}]"
                if block.type == "compaction" and block.content:
                    messages, blocks = [self._summary(block, place)], {}
                else:
                    blocks[place] = block
            if blocks or not turn.content:
                messages += self._message(speaker, blocks)
        return messages

    def _summary(self, block: Block, where: str) -> Message:
        summary = self._parts(block.content, f"{where}.content")
        changes = self._parts(block.tool_changes, f"{where}.tool_changes")
        return Message("user", paragraphs([SUMMARY_HEADING, *summary, *changes]))

    def _message(self, speaker: Role, blocks: dict[str, Block]) -> list[Message]:
        """Translate a message's blocks, by their paths. Its tool results go ahead of the rest."""
        results, calls, thoughts = [], [], []
        parts: list[Part] = []
        for place, block in blocks.items():
            if block.type == "tool_result":
                result = paragraphs(self._parts(block.content, f"{place}.content"))
                if block.is_error:
                    result.insert(0, "Error: ")
                results.append(Message("tool", result, call_id=block.tool_use_id))
            elif block.type == "tool_use" and speaker == "assistant":
                calls.append(ToolCall(block.id, block.name, json.dumps(block.input)))
            elif block.type == "thinking":
                thoughts.append(block.thinking)
            else:
                parts += self._part(block, place)
        if results and not any(parts) and not calls:
            return results
        reasoning = "\n\n".join(thoughts) or None
        return [*results, Message(speaker, paragraphs(parts), None, reasoning, calls)]

    def _parts(self, content: str | list[Block] | dict[str, Any] | None, where: str) -> list[Part]:
        if isinstance(content, list):
            return [
                part
                for index, block in enumerate(content)
                for part in self._part(block, f"{where}[{index}]")
            ]
        if isinstance(content, dict):
            return [json.dumps(content, ensure_ascii=False)]
        return [content or ""]

    def _part(self, block: Block, where: str) -> list[Part]:
        source = block.source
        match block.type:
            case "text" | "left_out" if block.text is None:
                raise required(f"{where}.text")
            case "text" | "left_out":
                return [block.text or ""]
            case "image" | "document" as kind if isinstance(source, BlockSource):
                return [block.context or "", *self._source(kind, block.title, source, where)]
            case "image" | "document":
                raise required(f"{where}.source")
            case "search_result":
                named = [block.title or "", source if isinstance(source, str) else ""]
                return [*named, *self._parts(block.content, f"{where}.content")]
            case "tool_reference" | "tool_addition":
                return [self._added_tool(block.tool or ToolReference(block.tool_name), where)]
            case "tool_removal" if block.tool and block.tool.name:
                return [removed_tool(block.tool.name)]
            case "tool_removal":
                return [""]
            case "browser_state":
                state = {"tabs": block.tabs, "changes": block.state_changes or []}
                return [f"Browser state: {json.dumps(state, ensure_ascii=False)}"]
            # A compaction that failed has no summary.
            case "compaction" if not block.content:
                return []
        return [left_out(f"a misplaced {block.type} block")]

    def _source(self, kind: Kind, title: str | None, source: BlockSource, where: str) -> list[Part]:
        match source.type:
            case "base64" if is_string(source.data):
                data = memoryview(source.data)
                return [by_content(Source(where, data, kind, is_base64=True, name=title))]
            case "url" if is_string(source.url):
                return [by_content(Source(where, memoryview(source.url), kind, name=title))]
            case "text" if is_string(source.data):
                return [title or "", decode(bytes(source.data), str)]
            case "base64" | "text":
                raise required(f"{where}.source.data")
            case "url":
                raise required(f"{where}.source.url")
            case "content":
                return [title or "", *self._parts(source.content, f"{where}.source.content")]
            case "file":
                return [uploaded_file(title)]
        return [left_out(f"content from a source of the type {source.type[:60]!r}")]

    def _added_tool(self, reference: ToolReference, where: str) -> str:
        name = reference.name
        if reference.definition:
            name = reference.definition.name
            defined = reference.definition.neutral(f"{where}.tool.definition", deferred=True)
            self.tools = with_tools(self.tools, defined)
        for tool in self.tools:
            if tool.name == name:
                return added_tool(tool)
        return f"There is no tool named {name}."
