"""Writes a response's output items: into the history, and to the client as events."""

from typing import Any

from mlxserve.api.dialects.answer import new_id
from mlxserve.api.dialects.realtime.events import EventSender
from mlxserve.api.dialects.realtime.history import Content, History, Item, SpokenPassage, Status


class Output:
    """The items of one response, of which the last may be open.

    With no `history`, the response is out of band, and only the client sees them.
    """

    def __init__(self, events: EventSender, response_id: str, history: History | None) -> None:
        self._events = events
        self._response_id = response_id
        self._history = history
        # The user may add items meanwhile, and the answer goes before those.
        self._last = history.items[-1] if history and history.items else None
        self._open: Item | None = None
        self.items: list[Item] = []

    async def write_text(self, text: str) -> None:
        message = await self._message("output_text")
        message.content[0].text += text
        await self._send_part("response.output_text.delta", message, delta=text)

    async def begin_passage(self, text: str) -> SpokenPassage:
        """Add to the transcript. The passage's audio follows."""
        message = await self._message("output_audio")
        start_ms = message.passages[-1].end_ms if message.passages else 0.0
        passage = SpokenPassage(text, start_ms, start_ms)
        message.passages.append(passage)
        message.content[0].text += text
        await self._send_part("response.output_audio_transcript.delta", message, delta=text)
        return passage

    async def write_audio(self, audio: bytes, duration_ms: float) -> None:
        assert self._open
        self._open.passages[-1].end_ms += duration_ms
        # msgspec writes bytes as base64.
        await self._send_part("response.output_audio.delta", self._open, delta=audio)

    async def begin_call(self, name: str, reasoning: str) -> None:
        call = Item("function_call", call_id=new_id("call_"), name=name)
        call.reasoning = reasoning or None
        await self._begin(call)

    async def write_arguments(self, text: str) -> None:
        call = self._open
        assert call
        call.arguments += text
        await self._send_call("delta", call, delta=text)

    async def close_item(self, status: Status = "completed") -> None:
        """End the open item, if there is one."""
        item, self._open = self._open, None
        if item is None:
            return
        item.status = status
        if item.type == "message":
            await self._close_part(item)
        elif status == "completed":
            # Clients run a call at this event, so one that was cut off gets none.
            await self._send_call("done", item, name=item.name, arguments=item.arguments)
        await self._announce("done", item)

    async def _message(self, content_type: str) -> Item:
        """Return the open message, or begin one."""
        if self._open and self._open.type == "message":
            return self._open
        message = Item("message")
        await self._begin(message)
        message.content.append(Content(content_type))
        await self._send_part("response.content_part.added", message, part=_part(message))
        return message

    async def _begin(self, item: Item) -> None:
        await self.close_item()
        item.status = "in_progress"
        self._open = item
        self.items.append(item)
        if self._history:
            self._history.insert(item, after=self._last)
            self._last = item
        await self._announce("added", item)

    async def _close_part(self, message: Item) -> None:
        # A cancellation can come between an item and its part.
        if not message.content:
            return
        text = message.content[0].text
        if message.content[0].type == "output_text":
            await self._send_part("response.output_text.done", message, text=text)
        else:
            await self._send_part("response.output_audio.done", message)
            await self._send_part("response.output_audio_transcript.done", message, transcript=text)
        await self._send_part("response.content_part.done", message, part=_part(message))

    async def _announce(self, stage: str, item: Item) -> None:
        await self._send(f"response.output_item.{stage}", item=item.to_json())
        if self._history:
            await self._events.send(
                f"conversation.item.{stage}",
                previous_item_id=self._history.id_before(item),
                item=item.to_json(),
            )

    async def _send_part(self, kind: str, message: Item, **fields: Any) -> None:
        await self._send(kind, item_id=message.id, content_index=0, **fields)

    async def _send_call(self, stage: str, call: Item, **fields: Any) -> None:
        kind = f"response.function_call_arguments.{stage}"
        await self._send(kind, item_id=call.id, call_id=call.call_id, **fields)

    async def _send(self, kind: str, **fields: Any) -> None:
        index = len(self.items) - 1
        await self._events.send(kind, response_id=self._response_id, output_index=index, **fields)


def _part(message: Item) -> dict[str, Any]:
    """A message's content, as the events about a part name it."""
    content = message.content[0]
    return content.to_json() | {"type": content.type.removeprefix("output_")}
