"""One response: generates an answer, and speaks each passage while the next is written."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from mlxserve.api.dialects.answer import new_id
from mlxserve.api.dialects.audio_stream import AudioStream
from mlxserve.api.dialects.realtime.events import ROUTE, EventSender
from mlxserve.api.dialects.realtime.history import History
from mlxserve.api.dialects.realtime.output import Output
from mlxserve.api.dialects.realtime.script import Passage, Script
from mlxserve.api.dialects.realtime.session import SessionConfig
from mlxserve.api.server.traffic import RequestLog
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.events import (
    CallDelta,
    CallStarted,
    Delta,
    Done,
    Event,
    Finished,
    ReasoningDelta,
)
from mlxserve.protocol.notices import notices_field, notify
from mlxserve.protocol.synthesis import Encoding, SynthesisRequest
from mlxserve.router.metrics import NOTES
from mlxserve.router.record import RECORD
from mlxserve.router.router import Router
from mlxserve.router.tasks.sentences import is_speakable

_ENCODINGS: dict[str, Encoding] = {"audio/pcm": "pcm", "audio/pcmu": "mulaw", "audio/pcma": "alaw"}
# Some families give a whole sentence at once, and clients limit a frame to 1 MiB.
_MAX_DELTA_BYTES = 2**16

# What is to be written, in order. None ends the queue.
_Piece = Passage | Delta | CallStarted | CallDelta | None


@dataclass
class Answer:
    """What a response is made from: a stream of text, and the model that speaks it, if any."""

    events: AsyncGenerator[Event, None]
    voice_model: Entry | None


class Response:
    """A response in progress, from `response.created` to `response.done`."""

    def __init__(
        self,
        router: Router,
        events: EventSender,
        session: SessionConfig,
        history: History | None,
        metadata: dict[str, Any] | None,
    ) -> None:
        self.id = new_id("resp_")
        self.is_out_of_band = history is None
        self.output = Output(events, self.id, history)
        self._router = router
        self._events = events
        self._session = session
        self._metadata = metadata
        self._speaks = session.wants_audio
        self._has_sound = False
        # Set ahead of `response.done`, at which a client may ask for the next response.
        self.is_over = False
        self._reasoning = ""
        self._was_cut_off = False
        self._usage: Done | None = None
        self._cancel_reason: str | None = None
        self._working: asyncio.Task[None] | None = None

    async def run(self, prepare: Callable[[], Awaitable[Answer]]) -> None:
        """Answer, and report how that ended. Each response has a line of its own in the log."""
        socket = self._events.record
        line = RequestLog(self._router, ROUTE, socket.peer, socket.given_id or "")
        status, details = "cancelled", None
        try:
            await self._events.send("response.created", response=self._to_json("in_progress"))
            # Of OpenAI's two reasons, the other says that the user began to speak.
            with line.record.cancelled_by(lambda: self.cancel("client_cancelled")):
                status, details = await self._outcome(prepare)
            await self.output.close_item("completed" if status == "completed" else "incomplete")
        finally:
            line.write(status, "RESPONSE", ROUTE, routine=False)
        self.is_over = True
        done = self._to_json(status, details)
        await self._events.send("response.done", response=done, **notices_field())

    def cancel(self, reason: str) -> None:
        """Stop generating and speaking. `run` then closes what is open."""
        if self._cancel_reason is None:
            self._cancel_reason = reason
            if self._working:
                self._working.cancel()

    async def _outcome(
        self, prepare: Callable[[], Awaitable[Answer]]
    ) -> tuple[str, dict[str, Any] | None]:
        """Do the work, and return the response's `status` and `status_details`."""
        self._working = asyncio.create_task(self._work(prepare))
        if self._cancel_reason:
            self._working.cancel()
        try:
            await self._working
        except asyncio.CancelledError:
            this_task = asyncio.current_task()
            if this_task and this_task.cancelling():
                raise
            return "cancelled", {"type": "cancelled", "reason": self._cancel_reason}
        except Exception as error:
            failure = self._events.describe_failure(error, "a response")
            return "failed", {"type": "failed", "error": failure}
        finally:
            self._working = None
        if self._was_cut_off:
            return "incomplete", {"type": "incomplete", "reason": "max_output_tokens"}
        return "completed", None

    async def _work(self, prepare: Callable[[], Awaitable[Answer]]) -> None:
        answer = await prepare()
        self._speaks = answer.voice_model is not None
        pieces: asyncio.Queue[_Piece] = asyncio.Queue()
        reading = asyncio.create_task(self._read(answer.events, pieces))
        # Or the log line would have a remark for every passage, and the voice's stages.
        NOTES.set(None)
        RECORD.set(None)
        try:
            while (piece := await pieces.get()) is not None:
                await self._write(piece, answer.voice_model)
            await reading
        finally:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)
        if answer.voice_model and self.output.items and not self._has_sound:
            await self._end_in_silence(answer.voice_model)

    async def _read(
        self, events: AsyncGenerator[Event, None], pieces: asyncio.Queue[_Piece]
    ) -> None:
        """Read the model's events at its own pace, which is far ahead of the voice."""
        script = Script()
        try:
            async with contextlib.aclosing(events):
                async for event in events:
                    for piece in self._pieces_of(event, script):
                        pieces.put_nowait(piece)
        finally:
            pieces.put_nowait(None)

    def _pieces_of(self, event: Event, script: Script) -> list[_Piece]:
        match event:
            case Delta(text=text) if self._speaks:
                return [*script.add(text)]
            case Delta(text=text) if text:
                return [event]
            case ReasoningDelta(text=text):
                self._reasoning += text
            case CallStarted():
                return [*script.finish(), event]
            case CallDelta():
                return [event]
            case Finished(reason=reason):
                self._was_cut_off = reason == "length"
                return [*script.finish()]
            case Done():
                self._usage = event
        return []

    async def _write(self, piece: _Piece, voice_model: Entry | None) -> None:
        match piece:
            case Passage():
                assert voice_model
                await self._speak(piece, voice_model)
            case Delta(text=text):
                await self.output.write_text(text)
            case CallStarted(name=name):
                await self.output.begin_call(name, self._reasoning)
            case CallDelta(text=text):
                await self.output.write_arguments(text)

    async def _speak(self, passage: Passage, voice_model: Entry) -> None:
        spoken = await self.output.begin_passage(passage.written)
        if is_speakable(passage.spoken):
            try:
                await self._stream_audio(passage.spoken, voice_model)
            except ServeError as error:
                if error.field != "input":
                    raise
                notify("left out words that this voice cannot say", "audio.output.voice")
        spoken.is_complete = True

    async def _end_in_silence(self, voice_model: Entry) -> None:
        """Give some audio to an answer of only emoji or code, since clients wait for it."""
        last = self.output.items[-1]
        if last.passages:
            await self._stream_audio("…", voice_model)

    async def _stream_audio(self, text: str, voice_model: Entry) -> None:
        config = self._session.audio.output
        request = SynthesisRequest(text=text, voice=config.voice, speed=config.speed)
        chunks = self._router.synthesis.speak(voice_model, request)
        stream = AudioStream(chunks, _ENCODINGS[config.format.type], config.format.sample_rate)
        async with contextlib.aclosing(stream.encoded()) as encoded:
            async for audio in encoded:
                for start in range(0, len(audio), _MAX_DELTA_BYTES):
                    delta = audio[start : start + _MAX_DELTA_BYTES]
                    self._has_sound = True
                    duration_ms = 1000 * len(delta) / config.format.bytes_per_second
                    await self.output.write_audio(delta, duration_ms)

    def _to_json(self, status: str, details: dict[str, Any] | None = None) -> dict[str, Any]:
        config = self._session.audio.output
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "status_details": details,
            "output": [item.to_json() for item in self.output.items],
            "output_modalities": ["audio"] if self._speaks else ["text"],
            "max_output_tokens": self._session.max_output_tokens,
            "audio": {"output": {"format": config.format.to_json(), "voice": config.voice}},
            "metadata": self._metadata,
            "usage": _usage(self._usage) if self._usage else None,
        }


def _usage(done: Done) -> dict[str, Any]:
    """The chat model's tokens. It reads a transcript, so none of them are audio."""
    return {
        "total_tokens": done.prompt_tokens + done.completion_tokens,
        "input_tokens": done.prompt_tokens,
        "output_tokens": done.completion_tokens,
        "input_token_details": {
            "cached_tokens": done.cached_tokens,
            "text_tokens": done.prompt_tokens,
            "audio_tokens": 0,
        },
        "output_token_details": {"text_tokens": done.completion_tokens, "audio_tokens": 0},
    }
