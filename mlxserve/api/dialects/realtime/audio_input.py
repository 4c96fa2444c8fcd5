"""A session's input audio buffer: decodes the client's audio, and cuts it into items."""

import asyncio
import contextlib
import time
from typing import TYPE_CHECKING

from msgspec import Raw
from msgspec.structs import replace

from mlxserve.api.dialects.content import is_string
from mlxserve.api.dialects.realtime import turns
from mlxserve.api.dialects.realtime.endings import EndingJudge
from mlxserve.api.dialects.realtime.events import EventSender
from mlxserve.api.dialects.realtime.items import ItemTracker
from mlxserve.api.dialects.realtime.models import find_speech_model
from mlxserve.api.dialects.realtime.session import SessionConfig
from mlxserve.media import data_uri
from mlxserve.media.pool import CancelToken
from mlxserve.protocol.errors import ServeError, field_error
from mlxserve.protocol.transcription import TranscriptDelta
from mlxserve.router.router import Router

if TYPE_CHECKING:
    from mlxserve.media.microphone import LiveAudioDecoder, SpeechScorer

_MAX_APPEND_BYTES = 15 * 2**20
_SLICE_BYTES = 2**16
_RETRY_SECONDS = 10.0


async def decode_audio(audio: Raw, field: str) -> bytes:
    """Decode the base64 of an event's audio."""
    if not is_string(audio):
        raise field_error(field, "is required, as base64")
    try:
        decoded = await asyncio.to_thread(data_uri.decode, memoryview(audio), CancelToken())
    except ServeError as error:
        raise field_error(field, f": {error}") from None
    data = decoded.getvalue()
    if len(data) > _MAX_APPEND_BYTES:
        raise field_error(field, "is over 15 MiB: send it in several appends")
    return data


class AudioInput:
    """Takes the client's audio to the speech model, and commits each turn that it detects."""

    def __init__(self, router: Router, events: EventSender, session: SessionConfig) -> None:
        self._router = router
        self._events = events
        self._session = session
        self.items = ItemTracker(router, events)
        self._judge = EndingJudge(router, events, self.items)
        self._decoder: LiveAudioDecoder | None = None
        self._scorer: SpeechScorer | None = None
        self._elapsed_bytes = 0
        self._turns = self._new_turn_tracker(speaking=False)
        self._connect_error: ServeError | None = None
        self._retry_at = 0.0

    @property
    def is_speaking(self) -> bool:
        """Whether the user is in the middle of a turn."""
        return self._turns is not None and self._turns.speaking

    async def configure(self, session: SessionConfig) -> None:
        """Apply new settings. Audio that came under the old ones is flushed first."""
        old, new = self._session.audio.input, session.audio.input
        is_same_type = session.type == self._session.type
        self._session = session
        if is_same_type and (new.format, new.turn_detection) == (old.format, old.turn_detection):
            return
        speaking = self.is_speaking
        await self.items.append(self._flush())
        self._decoder = None
        self._turns = self._new_turn_tracker(speaking)

    async def try_model(self, session: SessionConfig) -> None:
        """Switch to the speech model of these settings, or raise if it refuses them."""
        if self.items.connected or not session.is_conversation:
            await self._connect(session)
            return
        # A conversation may be all text, so its speech model waits for the first audio.
        entry = await find_speech_model(self._router, session)
        await self._router.speech.check(entry, session.audio.input.transcription.options())
        self._connect_error = None

    async def transcribe(self, audio: Raw, field: str) -> str:
        """Transcribe a whole recording in the session's format, apart from the buffer."""
        data = await decode_audio(audio, field)
        entry = await find_speech_model(self._router, self._session)
        pcm = await asyncio.to_thread(self._convert_whole, data)
        options = replace(self._session.audio.input.transcription.options(), live=False)
        pieces = []
        async with (
            self._router.speech.listen(entry, options) as listener,
            contextlib.aclosing(listener.transcribe(pcm)) as events,
        ):
            async for event in events:
                if isinstance(event, TranscriptDelta):
                    pieces.append(event.text)
        return "".join(pieces)

    async def _connect(self, session: SessionConfig) -> None:
        """Connect to the speech model of these settings, with their options."""
        entry = await find_speech_model(self._router, session)
        await self.items.connect(entry, session.audio.input.transcription.options())
        self._connect_error = None

    async def append(self, data: bytes) -> None:
        for start in range(0, len(data), _SLICE_BYTES):
            await self._ensure_connected()
            # Not on the media pool, where a long clip could keep captions waiting.
            chunks = await asyncio.to_thread(self._convert, data[start : start + _SLICE_BYTES])
            for pcm, probability in chunks:
                events = self._turns.take(pcm, probability) if self._turns else [pcm]
                for event in events:
                    await self._handle(event)

    async def commit(self, announce: bool) -> None:
        await self._ensure_connected()
        await self.items.append(self._flush())
        await self.items.commit(announce)

    def clear(self) -> None:
        self._flush()
        self._decoder = None
        self.items.clear()

    async def close(self) -> None:
        await self._judge.close()
        await self.items.close()

    async def _handle(self, event: turns.TurnEvent) -> None:
        match event:
            case bytes():
                # The worker may have gone meanwhile, and no item would report this audio lost.
                await self._ensure_connected()
                self._judge.hear(event)
                await self.items.append(event)
            case turns.SpeechStarted(ms):
                await self._send_boundary("speech_started", audio_start_ms=ms)
                await self.items.observer.on_speech_started()
                if self._turns and self._turns.is_semantic:
                    await self._judge.begin_turn()
            case turns.Paused():
                self.items.start_preview()
            case turns.MayHaveStopped():
                assert self._turns
                if await self._judge.is_finished():
                    await self._handle(self._turns.stop())
            case turns.SpeechStopped(ms):
                await self._send_boundary("speech_stopped", audio_end_ms=ms)
                # A commit would drop the preview's pass, and start the same one again.
                await self.items.preview()
                await self.items.commit(by_detector=True)

    async def _send_boundary(self, name: str, **fields: int) -> None:
        await self._events.send(f"input_audio_buffer.{name}", item_id=self.items.open.id, **fields)

    async def _ensure_connected(self) -> None:
        """Connect to the model if not connected. After its worker has died, this reloads it."""
        if self.items.connected:
            return
        # A microphone sends ten appends a second, and each try may start a process.
        if self._connect_error and time.monotonic() < self._retry_at:
            raise self._connect_error
        try:
            await self._connect(self._session)
        except ServeError as error:
            self._connect_error, self._retry_at = error, time.monotonic() + _RETRY_SECONDS
            raise

    def _new_turn_tracker(self, speaking: bool) -> turns.TurnTracker | None:
        detection = self._session.audio.input.turn_detection
        if detection is None:
            return None
        is_conversation = self._session.is_conversation
        return turns.TurnTracker(detection, is_conversation, self._elapsed_bytes, speaking)

    def _convert(self, data: bytes) -> list[tuple[bytes, float]]:
        """Resample audio. If turns are detected, cut it into chunks with their odds of speech."""
        from mlxserve.media.microphone import SpeechScorer

        if self._decoder is None:
            self._decoder = self._new_decoder()
        pcm = self._decoder.convert(data)
        self._elapsed_bytes += len(pcm)
        if self._turns is None:
            return [(pcm, 1.0)]
        if self._scorer is None:
            self._scorer = SpeechScorer()
        return self._scorer.score(pcm)

    def _convert_whole(self, data: bytes) -> bytes:
        decoder = self._new_decoder()
        return decoder.convert(data) + decoder.flush()

    def _new_decoder(self) -> "LiveAudioDecoder":
        # Imported late, since PyAV is slow to import and most servers never need it.
        from mlxserve.media.microphone import LiveAudioDecoder

        audio_format = self._session.audio.input.format
        return LiveAudioDecoder(audio_format.type, audio_format.sample_rate)

    def _flush(self) -> bytes:
        """Return the open item's audio that the resampler and the detector still hold."""
        held = self._scorer.flush() if self._scorer else b""
        if self._turns:
            held = self._turns.flush(held)
        if self._decoder:
            held += self._decoder.flush()
        return held
