"""A conversation's items, and the neutral messages that they add up to."""

from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.structs import replace

from mlxserve.api.dialects.answer import new_id
from mlxserve.api.dialects.options import paragraphs
from mlxserve.api.dialects.realtime.events import ProtocolError
from mlxserve.protocol.parts import Part, Source
from mlxserve.protocol.request import Message, Role, ToolCall
from mlxserve.settings.declared import Settings

ItemType = Literal["message", "function_call", "function_call_output"]
Status = Literal["in_progress", "completed", "incomplete"]

# Ordinary speech. It stands in for the length of a passage whose sound was cut off.
_MS_PER_CHARACTER = 65
_OLD_PICTURE = "[Left out an earlier picture.]"


@dataclass
class SpokenPassage:
    """A stretch of an answer's text, and when it is heard in the answer's audio."""

    text: str
    start_ms: float
    end_ms: float
    is_complete: bool = False

    def heard_by(self, ms: float) -> str:
        """The whole words that have been spoken by then, taking each character to be as long."""
        if ms <= self.start_ms:
            return ""
        if self.is_complete and ms >= self.end_ms:
            return self.text
        duration = self.end_ms - self.start_ms
        if not self.is_complete:
            duration = max(duration, len(self.text) * _MS_PER_CHARACTER, 1)
        count = int(len(self.text) * (min(ms, self.end_ms) - self.start_ms) / duration)
        # Scripts that have no spaces can be cut anywhere.
        if " " not in self.text.strip() and not self.text.isascii():
            return self.text[:count]
        return self.text[: self.text.rfind(" ", 0, count + 1) + 1]


@dataclass
class Content:
    """One part of a message. The `text` of audio is its transcript, and no sound is kept."""

    type: str
    text: str = ""
    picture: Source | None = None

    def to_json(self) -> dict[str, Any]:
        if self.type == "input_image":
            return {"type": self.type}
        if self.type.endswith("audio"):
            return {"type": self.type, "transcript": self.text}
        return {"type": self.type, "text": self.text}


@dataclass(eq=False)
class Item:
    """A message, a function call or a call's output."""

    type: ItemType
    id: str = field(default_factory=lambda: new_id("item_"))
    status: Status = "completed"
    role: Role = "assistant"
    content: list[Content] = field(default_factory=list)
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: str = ""
    # What led to a call, which some chat templates show until the call is answered.
    reasoning: str | None = None
    passages: list[SpokenPassage] = field(default_factory=list)

    @property
    def size(self) -> int:
        """Roughly the bytes that it holds."""
        size = len(self.arguments) + len(self.output) + len(self.reasoning or "")
        for part in self.content:
            size += len(part.picture.location) if part.picture else len(part.text)
        return size

    def truncate(self, ms: int) -> None:
        """Keep only the text that was heard in this much of the audio."""
        for passage in self.passages:
            passage.text = passage.heard_by(ms)
            passage.end_ms, passage.is_complete = min(passage.end_ms, ms), True
        self.content[0].text = "".join(passage.text for passage in self.passages).rstrip()

    def to_json(self) -> dict[str, Any]:
        fields = {
            "id": self.id,
            "object": "realtime.item",
            "type": self.type,
            "status": self.status,
        }
        if self.type == "message":
            content = [part.to_json() for part in self.content]
            return fields | {"role": self.role, "content": content}
        if self.type == "function_call":
            call = {"call_id": self.call_id, "name": self.name, "arguments": self.arguments}
            return fields | call
        return fields | {"call_id": self.call_id, "output": self.output}


class History:
    """The items of a conversation, in order."""

    def __init__(self) -> None:
        self.items: list[Item] = []

    def find(self, item_id: str | None) -> Item | None:
        return next((item for item in reversed(self.items) if item.id == item_id), None)

    def require(self, item_id: str | None, field: str, code: str = "invalid_item_id") -> Item:
        item = self.find(item_id)
        if item is None:
            message = f"`{field}`: the conversation has no item {str(item_id)[:100]!r}"
            raise ProtocolError(message, code, field)
        return item

    def insert(self, item: Item, after: Item | None) -> None:
        """Put an item after another, or at the end if that one is not here."""
        if after in self.items:
            self.items.insert(self.items.index(after) + 1, item)
        else:
            self.items.append(item)

    def id_before(self, item: Item) -> str | None:
        if item not in self.items[1:]:
            return None
        return self.items[self.items.index(item) - 1].id

    def trim(self, settings: Settings) -> list[Item]:
        """Forget the oldest pictures and items that no request could hold. Returns those items."""
        with_pictures = [part for item in self.items for part in item.content if part.picture]
        total = sum(item.size for item in self.items)
        for index, part in enumerate(with_pictures[:-1]):
            assert part.picture
            is_surplus = len(with_pictures) - index > settings.max_media_parts
            if is_surplus or total > settings.max_body_size:
                total -= len(part.picture.location)
                part.picture, part.text = None, _OLD_PICTURE
        dropped = []
        # One message is the instructions.
        while len(self.items) > 1 and (
            len(self.items) >= settings.max_messages or total > settings.max_body_size
        ):
            dropped.append(self.items.pop(0))
            total -= dropped[-1].size
        return dropped


def to_messages(items: list[Item]) -> list[Message]:
    """Translate items. An assistant's text and the calls that follow it are one message."""
    messages: list[Message] = []
    for item in items:
        if item.type == "message":
            parts: list[Part] = [part.picture or part.text for part in item.content]
            # A cough has no transcript, and an answer may be cut off before its first word.
            if any(parts):
                messages.append(Message(item.role, paragraphs(parts)))
        elif item.type == "function_call_output":
            messages.append(Message("tool", [item.output], call_id=item.call_id))
        elif item.status == "completed":
            turn = Message("assistant", [])
            if messages and messages[-1].role == "assistant":
                turn = messages.pop()
            calls = [*turn.calls, ToolCall(item.call_id, item.name, item.arguments)]
            messages.append(replace(turn, calls=calls, reasoning=turn.reasoning or item.reasoning))
    return messages
