"""The client's events, and the items in them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from mlxserve.api.dialects.content import is_string
from mlxserve.api.dialects.options import required
from mlxserve.api.dialects.realtime.history import Content, Item, ItemType
from mlxserve.api.server.decoding import decode
from mlxserve.protocol.parts import Source

Id = Annotated[str, Meta(max_length=512)]


class Envelope(Struct):
    """An event's id, which is read first so that even an invalid event's error can name it."""

    event_id: Any = None


class ClientContent(Struct):
    """A part of a message. `text` and `audio` are the beta's names for an assistant's parts."""

    type: Literal[
        "input_text", "input_audio", "input_image", "output_text", "output_audio", "text", "audio"
    ]
    text: str | None = None
    audio: Raw = Raw()
    transcript: str | None = None
    image_url: Raw = Raw()
    detail: str | None = None

    @property
    def needs_transcript(self) -> bool:
        return self.type == "input_audio" and self.transcript is None

    def neutral(self, where: str, role: str) -> Content:
        if self.type == "input_image":
            if not is_string(self.image_url):
                raise required(f"{where}.image_url")
            # A copy, since a view would keep the whole event in memory.
            location = memoryview(bytes(self.image_url))
            picture = Source(where, location, low_detail=self.detail == "low")
            return Content(self.type, picture=picture)
        direction = "output" if role == "assistant" else "input"
        if self.type.endswith("audio"):
            return Content(f"{direction}_audio", self.transcript or "")
        if self.text is None:
            raise required(f"{where}.text")
        return Content(f"{direction}_text", self.text)


class ClientItem(Struct):
    """An item from the client. It has the fields of every type of item."""

    type: ItemType | Literal["item_reference"] = "message"
    id: Id | None = None
    role: Literal["system", "user", "assistant"] | None = None
    content: list[ClientContent] | None = None
    call_id: Id | None = None
    name: Id | None = None
    arguments: str | None = None
    output: str | None = None

    def neutral(self, where: str) -> Item:
        """Translate any item but a reference. Audio is not yet transcribed."""
        assert self.type != "item_reference"
        item = Item(self.type)
        item.id = self.id or item.id
        for name in _REQUIRED[self.type]:
            if getattr(self, name) is None:
                raise required(f"{where}.{name}")
        item.role = self.role or item.role
        item.call_id = self.call_id or item.id
        item.name, item.arguments = self.name or "", self.arguments or ""
        item.output = self.output or ""
        for index, part in enumerate(self.content or []):
            item.content.append(part.neutral(f"{where}.content[{index}]", item.role))
        return item


_REQUIRED = {
    "message": ("role", "content"),
    "function_call": ("name", "arguments"),
    "function_call_output": ("call_id", "output"),
}


class ResponseOptions(Struct):
    """The fields of `response.create` that a session does not have."""

    conversation: str | None = None
    input: list[ClientItem] | None = None
    metadata: dict[str, Any] | None = None


class _WithOptions(Struct):
    response: ResponseOptions | None = None


class ClientEvent(Struct):
    """An event from the client. It has the fields of every type of event."""

    type: str
    session: dict[str, Any] | None = None
    audio: Raw = Raw()
    final: bool = False
    item: ClientItem | None = None
    item_id: str | None = None
    previous_item_id: str | None = None
    content_index: int = 0
    audio_end_ms: Annotated[int, Meta(ge=0)] | None = None
    response: dict[str, Any] | None = None
    response_id: str | None = None

    def response_options(self) -> ResponseOptions:
        encoded = msgspec.json.encode({"response": self.response})
        return decode(encoded, _WithOptions).response or ResponseOptions()

    def response_settings(self) -> dict[str, Any]:
        """The session's settings that this response overrides."""
        fields = self.response or {}
        own = ResponseOptions.__struct_fields__
        return {name: value for name, value in fields.items() if name not in own}
