"""A connection's items, from first audio to transcript, and its stream to the speech model."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from mlxserve.api.dialects.answer import new_id
from mlxserve.api.dialects.openai.transcripts import languages_field
from mlxserve.api.server.http import error_body
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.transcription import (
    RATE,
    SAMPLE_BYTES,
    Completed,
    TranscriptDelta,
    TranscriptionOptions,
)
from mlxserve.router.router import Router
from mlxserve.router.tasks.listener import Listener

Emit = Callable[..., Awaitable[None]]
_TRANSCRIPTION = "conversation.item.input_audio_transcription"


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


class ItemTracker:
    """Sends the open item's audio to the model, and relays each item's text to the client."""

    def __init__(self, router: Router, emit: Emit) -> None:
        self._router = router
        self._emit = emit
        self.open = AudioItem()
        # The worker knows items by number. This is the open one's.
        self._number = 0
        # The items that wait for the rest of their text.
        self._committed: dict[int, AudioItem] = {}
        self._last_committed: str | None = None
        self._lease = contextlib.AsyncExitStack()
        self._listener: Listener | None = None
        self._relaying: asyncio.Task[None] | None = None
        self._entry: Entry | None = None
        self._drained = asyncio.Event()
        self._drained.set()

    @property
    def connected(self) -> bool:
        return self._listener is not None

    async def connect(self, entry: Entry, options: TranscriptionOptions) -> None:
        """Switch to this model and these options, once the committed items are complete."""
        if self._listener and self._entry and self._entry.key == entry.key:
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
        listener = await self._lease.enter_async_context(self._router.speech.listen(entry, options))
        self._listener, self._entry = listener, entry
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
            await self._listener.append(pcm)

    async def commit(self, announce: bool = True) -> None:
        """End the open item, and open the next."""
        if (listener := self._listener) is None:
            return
        item = self._committed[self._number] = self.open
        item.previous, self._last_committed = self._last_committed, item.id
        self._open_next()
        self._drained.clear()
        if announce:
            await self._emit(
                "input_audio_buffer.committed", item_id=item.id, previous_item_id=item.previous
            )
        await self._emit("conversation.item.added", **item.to_json(None))
        await listener.commit()

    def clear(self) -> None:
        """Discard the open item."""
        if self._listener:
            self._listener.clear()
        self._open_next()

    def _open_next(self) -> None:
        self._number += 1
        self.open = AudioItem()

    def _find(self, number: int) -> AudioItem | None:
        """Return an item by number, or None if it was cleared with text still on its way."""
        return self.open if number == self._number else self._committed.get(number)

    async def _relay(self, listener: Listener) -> None:
        """Forward the model's events. If its worker is lost, fail the items that had audio."""
        try:
            while True:
                event = await listener.receive()
                if isinstance(event, TranscriptDelta) and (item := self._find(event.item)):
                    item.pieces.append(event.text)
                    await self._emit_transcription("delta", item, delta=event.text)
                elif isinstance(event, Completed):
                    await self._complete(self._committed.pop(event.item), event.languages)
        except ServeError as error:
            lost = list(self._committed.values())
            # An item with no audio yet lives on, since `speech_started` may have named it.
            if self.open.samples:
                lost.append(self.open)
                self.open = AudioItem()
            self._listener, self._relaying, self._committed = None, None, {}
            await self._lease.aclose()
            for item in lost:
                await self._emit_transcription("failed", item, **error_body(error))
            self._drained.set()

    async def _complete(self, item: AudioItem, languages: list[str]) -> None:
        text, usage = "".join(item.pieces), {"type": "duration", "seconds": item.samples / RATE}
        heard = languages_field(languages if text else [])
        await self._emit_transcription("completed", item, transcript=text, usage=usage, **heard)
        await self._emit("conversation.item.done", **item.to_json(text))
        if not self._committed:
            self._drained.set()

    async def _emit_transcription(self, stage: str, item: AudioItem, **fields: Any) -> None:
        await self._emit(f"{_TRANSCRIPTION}.{stage}", item_id=item.id, content_index=0, **fields)
