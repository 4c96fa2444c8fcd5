"""A session's audio items, from first audio to transcript, and its stream to the speech model."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from typing import Any

from mlxserve.api.dialects.answer import new_id
from mlxserve.api.dialects.openai.transcripts import languages_field
from mlxserve.api.dialects.realtime.events import EventSender
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.transcription import (
    RATE,
    SAMPLE_BYTES,
    Completed,
    Preview,
    SpeechEvent,
    TranscriptDelta,
    TranscriptionOptions,
)
from mlxserve.router.router import Router
from mlxserve.router.tasks.listener import Listener

TRANSCRIPTION = "conversation.item.input_audio_transcription"


@dataclass
class AudioItem:
    """The audio between two commits, and its transcript so far."""

    id: str = field(default_factory=lambda: new_id("item_"))
    previous: str | None = None
    samples: int = 0
    pieces: list[str] = field(default_factory=list)

    def to_json(self, transcript: str | None) -> dict[str, Any]:
        item = {
            "id": self.id,
            "object": "realtime.item",
            "type": "message",
            "role": "user",
            "status": "in_progress" if transcript is None else "completed",
            "content": [{"type": "input_audio", "transcript": transcript}],
        }
        return {"previous_item_id": self.previous, "item": item}


class TurnObserver:
    """What a session does as its user speaks. A transcription session only orders the items."""

    def __init__(self) -> None:
        self._last_committed: str | None = None

    async def on_speech_started(self) -> None:
        """The detector has heard the start of a turn."""

    def on_preview(self, transcript: str) -> None:
        """The speaker has paused, and the turn would end with this transcript."""

    def on_committed(self, item_id: str, by_detector: bool) -> str | None:
        """An item's audio is complete. Returns the id of the item before it."""
        previous, self._last_committed = self._last_committed, item_id
        return previous

    def on_transcribed(self, item_id: str, transcript: str) -> None:
        """An item's transcript is complete. It is empty if the item failed."""


class ItemTracker:
    """Sends the open item's audio to the model, and relays each item's text to the client."""

    def __init__(self, router: Router, events: EventSender) -> None:
        self._router = router
        self._events = events
        self.observer = TurnObserver()
        self.open = AudioItem()
        # The worker knows items by number. This is the open one's.
        self._number = 0
        # The items that wait for the rest of their text.
        self._committed: dict[int, AudioItem] = {}
        self._lease = contextlib.AsyncExitStack()
        self._listener: Listener | None = None
        self._relaying: asyncio.Task[None] | None = None
        # The speech model, once there has been a stream to one.
        self.entry: Entry | None = None
        self._drained = asyncio.Event()
        self._drained.set()
        # The `samples` of the preview that is on its way, and the last one's text.
        self._preview_at: int | None = None
        self._preview_text = ""
        self._previewed = asyncio.Event()
        self._previewed.set()

    @property
    def connected(self) -> bool:
        return self._listener is not None

    async def connect(self, entry: Entry, options: TranscriptionOptions) -> None:
        """Switch to this model and these options, once the committed items are complete."""
        if self._listener and self.entry and self.entry.key == entry.key:
            await self._router.speech.check(entry, options)
            # Committed audio is transcribed with the options that held when it was spoken.
            await self.drain()
            if self._listener:
                self._listener.configure(options)
            return
        if self.open.samples:
            raise ServeError("the model can change only between items: commit or clear first")
        await self._router.speech.check(entry, options)
        await self.drain()
        await self.close()
        self._events.record.serve_live(entry.task, entry.id)
        listener = await self._lease.enter_async_context(self._router.speech.listen(entry, options))
        self._listener, self.entry = listener, entry
        self._number = 0
        self._relaying = asyncio.create_task(self._relay(listener))

    async def close(self) -> None:
        self._listener = None
        if self._relaying:
            self._relaying.cancel()
            self._relaying = None
        await self._lease.aclose()

    async def drain(self) -> None:
        """Wait until every committed item is complete or has failed."""
        await self._drained.wait()

    async def append(self, pcm: bytes) -> None:
        if pcm and self._listener:
            self.open.samples += len(pcm) // SAMPLE_BYTES
            self._abandon_preview()
            listener = self._listener
            await listener.append(pcm)
            self._events.record.amount = listener.amount

    def start_preview(self) -> None:
        """Have the open item transcribed as if it ended here. More audio abandons that."""
        if self._listener:
            self._previewed.clear()
            self._preview_at = self._listener.preview()

    async def preview(self) -> str:
        """Wait for the preview that was started, and return its transcript."""
        await self._previewed.wait()
        return self._preview_text

    async def commit(self, announce: bool = True, by_detector: bool = False) -> None:
        """End the open item, and open the next."""
        listener = self._listener
        if listener is None:
            return
        item = self._committed[self._number] = self.open
        item.previous = self.observer.on_committed(item.id, by_detector)
        self._open_next()
        self._drained.clear()
        if announce:
            await self._events.send(
                "input_audio_buffer.committed", item_id=item.id, previous_item_id=item.previous
            )
        await self._events.send("conversation.item.added", **item.to_json(None))
        await listener.commit()

    def clear(self) -> None:
        """Discard the open item."""
        if self._listener:
            self._listener.clear()
        self._open_next()

    def _open_next(self) -> None:
        self._number += 1
        self.open = AudioItem()
        self._abandon_preview()

    def _abandon_preview(self) -> None:
        self._preview_at, self._preview_text = None, ""
        self._previewed.set()

    def _find(self, number: int) -> AudioItem | None:
        """Return an item by number, or None if it was cleared with text still on its way."""
        return self.open if number == self._number else self._committed.get(number)

    async def _relay(self, listener: Listener) -> None:
        try:
            while True:
                event = await listener.receive()
                self._events.record.amount = listener.amount
                await self._forward(event)
        except ServeError as error:
            await self._fail_items(error)

    async def _forward(self, event: SpeechEvent) -> None:
        if isinstance(event, TranscriptDelta):
            item = self._find(event.item)
            if item:
                item.pieces.append(event.text)
                await self._send_transcription("delta", item, delta=event.text)
        elif isinstance(event, Completed):
            await self._complete(self._committed.pop(event.item), event.languages)
        elif isinstance(event, Preview) and event.samples == self._preview_at:
            self._preview_text = "".join([*self.open.pieces, event.text]).lstrip()
            self._previewed.set()
            self.observer.on_preview(self._preview_text)

    async def _complete(self, item: AudioItem, languages: list[str]) -> None:
        text = "".join(item.pieces)
        usage = {"type": "duration", "seconds": item.samples / RATE}
        heard = languages_field(languages if text else [])
        await self._send_transcription("completed", item, transcript=text, usage=usage, **heard)
        await self._events.send("conversation.item.done", **item.to_json(text))
        self.observer.on_transcribed(item.id, text)
        if not self._committed:
            self._drained.set()

    async def _fail_items(self, error: ServeError) -> None:
        """Fail the items that had audio, since their worker is lost."""
        lost = list(self._committed.values())
        # An item with no audio yet lives on, since `speech_started` may have named it.
        if self.open.samples:
            lost.append(self.open)
            self.open = AudioItem()
        self._listener, self._relaying, self._committed = None, None, {}
        self._abandon_preview()
        await self._lease.aclose()
        for item in lost:
            details = self._events.describe_failure(error, "a transcription")
            await self._send_transcription("failed", item, error=details)
            self.observer.on_transcribed(item.id, "")
        self._drained.set()

    async def _send_transcription(self, stage: str, item: AudioItem, **fields: Any) -> None:
        kind = f"{TRANSCRIPTION}.{stage}"
        await self._events.send(kind, item_id=item.id, content_index=0, **fields)
