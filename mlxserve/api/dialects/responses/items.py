"""The Responses API's input items, and their content."""

from typing import Any, Literal, get_args

import msgspec
from msgspec import UNSET, Raw, Struct

from mlxserve.api.dialects.answer import Json
from mlxserve.api.dialects.content import (
    LEFT_OUT,
    History,
    Undecoded,
    by_content,
    is_string,
    uploaded_file,
)
from mlxserve.api.dialects.options import Schema, required
from mlxserve.api.dialects.responses.tools import ResponseTool
from mlxserve.protocol.parts import Part, Source
from mlxserve.protocol.request import Effort

ContentType = Literal[
    "text",
    "input_text",
    "output_text",
    "summary_text",
    "reasoning_text",
    "refusal",
    "input_image",
    "input_audio",
    "input_file",
    "left_out",
]
ItemType = Literal[
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
    "tool_search_call",
    "tool_search_output",
    "additional_tools",
    "configuration_update",
    "current_time_reminder",
    "compaction",
    "compaction_trigger",
    "item_reference",
    "left_out",
]
RESPONSES_HISTORY = History(
    lists={"input": frozenset(get_args(ItemType))},
    blocks=frozenset(get_args(ContentType)),
    # What a model asked of OpenAI's built-in tools, as opposed to what they answered.
    silent=frozenset(
        {
            "apply_patch_call",
            "clock_call",
            "computer_call",
            "local_shell_call",
            "mcp_approval_request",
            "mcp_approval_response",
            "mcp_list_tools",
            "program",
            "reasoning_deadline",
            "shell_call",
            "video_metadata_call",
            "video_read_call",
            "web_search_call",
        }
    ),
)


class TextFormat(Struct, omit_defaults=True):
    """A request for plain text or structured output."""

    type: str | None = None
    name: str | None = None
    description: str | None = None
    schema: Schema | None = None
    strict: bool | None = None

    def __post_init__(self) -> None:
        # A response repeats its format, and clients' types require these there.
        self.type = self.type or "text"
        if self.type == "json_schema":
            self.name = self.name or "response"


class TextOptions(Struct, omit_defaults=True):
    """The `text` field. `verbosity` is a hint, and is only echoed."""

    format: TextFormat | None = None
    verbosity: str | None = None


class ReasoningOptions(Struct):
    """The `reasoning` field. `summary` is only echoed."""

    effort: Effort | None = None
    summary: str | None = None


class ToolEntry(Struct, omit_defaults=True):
    """A tool that an update defines, or an earlier one that it brings back."""

    definition: ResponseTool | None = None
    reference: ResponseTool | None = None


class ToolUpdate(Struct, omit_defaults=True):
    """The `tools` of a `configuration_update`."""

    replace: list[ToolEntry] | None = None
    add: list[ToolEntry] | None = None
    remove: list[ResponseTool] | None = None


class InlineAudio(Struct):
    """A recording in base64, as chat completions have it."""

    data: Raw
    format: str | None = None


class ItemContent(Struct, omit_defaults=True):
    """A part of an item's content."""

    type: ContentType
    text: str | None = None
    refusal: str | None = None
    detail: str | None = None
    image_url: Undecoded = UNSET
    audio_url: Undecoded = UNSET
    input_audio: InlineAudio | None = None
    file_data: Undecoded = UNSET
    file_url: Undecoded = UNSET
    file_id: str | None = None
    filename: str | None = None

    def neutral(self, where: str) -> Part:
        match self.type:
            case "input_image" if is_string(self.image_url):
                location = memoryview(self.image_url)
                return by_content(Source(where, location, low_detail=self.detail == "low"))
            case "input_audio" if is_string(self.audio_url):
                return Source(where, memoryview(self.audio_url), "audio")
            case "input_audio" if self.input_audio:
                return Source(where, memoryview(self.input_audio.data), "audio", is_base64=True)
            case "input_file" if is_string(self.file_data):
                return self._document(where, self.file_data, is_base64=True)
            case "input_file" if is_string(self.file_url):
                return self._document(where, self.file_url, is_base64=False)
            case "input_image" | "input_audio" | "input_file" if self.file_id:
                return uploaded_file(self.filename)
        field = _FIELDS.get(self.type, "text")
        text = getattr(self, field)
        if not isinstance(text, str):
            raise required(f"{where}.{field}")
        return text

    def _document(self, where: str, location: Raw, is_base64: bool) -> Source:
        return Source(
            where,
            memoryview(location),
            "document",
            is_base64,
            low_detail=self.detail == "low",
            name=self.filename,
        )

    def listed(self, role: str | None) -> Json:
        """Return the part as `input_items` lists it, with the fields that a client may omit."""
        part: Json = msgspec.json.decode(msgspec.json.encode(self))
        if self.type == "input_image":
            return {"detail": "auto"} | part
        if self.type in _FIELDS:
            return part
        if role == "assistant":
            return part | {"type": "output_text", "annotations": []}
        return part | {"type": "input_text"}


# The field that a part must have, unless that is `text`.
_FIELDS = {
    "refusal": "refusal",
    "input_image": "image_url",
    "input_audio": "audio_url",
    "input_file": "file_data",
}
Contents = str | list[ItemContent] | None


class InputItem(Struct, omit_defaults=True):
    """An item of `input`. It has the fields of every type of item."""

    type: ItemType | None = None
    id: str | None = None
    role: str | None = None
    content: Contents = None
    summary: list[ItemContent] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    output: str | list[ItemContent] | dict[str, Any] | None = None
    execution: str | None = None
    tools: list[ResponseTool] | ToolUpdate | None = None
    encrypted_content: str | None = None
    current_time: str | None = None
    reasoning: ReasoningOptions | None = None
    # A `configuration_update`'s options, or the note for an item that is left out.
    text: TextOptions | str | None = None

    @property
    def kind(self) -> ItemType:
        """The type, which a message and a reference may omit."""
        if self.type:
            return self.type
        if self.id and not self.role:
            return "item_reference"
        return "message"

    def listed(self) -> Json:
        """Return the item as `input_items` lists it, with the fields that a client may omit."""
        if self.kind == LEFT_OUT:
            return InputItem(id=self.id, role="developer", content=str(self.text)).listed()
        item: Json = msgspec.json.decode(msgspec.json.encode(self))
        item |= {"type": self.kind, "status": "completed"}
        if self.kind == "message":
            parts = self.content
            if not isinstance(parts, list):
                parts = [ItemContent("text", parts or "")]
            item["role"] = role = (self.role or "").lower()
            item["content"] = [part.listed(role) for part in parts]
        return item
