"""One realtime WebSocket.

Its events are handled one at a time, so that a model that is behind slows the sender.
"""

import asyncio
import contextlib
import time
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Raw, Struct
from starlette.websockets import WebSocket, WebSocketDisconnect

from mlxserve.api.dialects.answer import new_id
from mlxserve.api.dialects.options import required
from mlxserve.api.dialects.realtime.inbox import Inbox
from mlxserve.api.dialects.realtime.items import ItemTracker
from mlxserve.api.dialects.realtime.session import (
    AudioFormat,
    SessionConfig,
    TranscriptionConfig,
    TurnDetection,
)
from mlxserve.api.server.decoding import count_values, decode
from mlxserve.api.server.http import error_body
from mlxserve.media import data_uri
from mlxserve.media.pool import CancelToken
from mlxserve.protocol.errors import ServeError, drop_tracebacks
from mlxserve.protocol.notices import collect_notices, notices_field
from mlxserve.router.router import Router

if TYPE_CHECKING:
    from mlxserve.media.microphone import LiveAudioDecoder, TurnDetector

_MAX_APPEND_BYTES = 15 * 2**20
_SLICE_BYTES = 2**16
_RETRY_SECONDS = 10.0


class Envelope(Struct):
    """An event's id, which is read first so that even an invalid event's error can name it."""

    event_id: Any = None


class ClientEvent(Struct):
    """An event from the client. It has the fields of every type of event."""

    type: str
    session: dict[str, Any] | None = None
    audio: Raw = Raw()
    final: bool = False


async def serve_socket(router: Router, socket: WebSocket) -> None:
    """Accept a socket, and serve it until it closes."""
    # A browser closes a socket unless one of the subprotocols that it offered is chosen.
    offered = socket.scope.get("subprotocols") or [None]
    await socket.accept("realtime" if "realtime" in offered else offered[0])
    await RealtimeConnection(router, socket).run()


class RealtimeConnection:
    """A transcription session: handles the client's events, and converts its audio."""

    def __init__(self, router: Router, socket: WebSocket) -> None:
        self._router = router
        self._socket = socket
        self._id = new_id("sess_")
        query = socket.query_params
        self._session = SessionConfig(
            AudioFormat(rate=router.settings.realtime_sample_rate),
            TranscriptionConfig(query.get("model")),
            TurnDetection() if query.get("intent") == "transcription" else None,
        )
        self._items = ItemTracker(router, self._emit)
        self._decoder: LiveAudioDecoder | None = None
        self._detector: TurnDetector | None = None
        self._elapsed_bytes = 0
        self._in_mid_turn = False
        self._connect_error: ServeError | None = None
        self._retry_at = 0.0
        self._open = True

    async def run(self) -> None:
        """Read and handle events until the client leaves or makes a final commit."""
        inbox = Inbox(self._socket)
        handling = asyncio.create_task(self._handle_events(inbox))
        reading = asyncio.create_task(inbox.fill())
        try:
            done, _ = await asyncio.wait([handling, reading], return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            handling.cancel()
            reading.cancel()
            await asyncio.wait([handling, reading])
            await self._items.close()
            # It refers back to this object, whose voice detector holds megabytes.
            del self._items

    async def _handle_events(self, inbox: Inbox) -> None:
        await self._emit("session.created", session=self._session.to_json(self._id))
        while self._open:
            text, event_id = await inbox.take(), None
            try:
                if text is None:
                    raise ServeError("events are JSON, in text frames")
                await count_values(text, self._router.settings.json_values)
                event_id = decode(text, Envelope).event_id
                await self._handle(decode(text, ClientEvent))
            except ServeError as error:
                drop_tracebacks(error)
                await self._emit("error", error=error_body(error)["error"] | {"event_id": event_id})

    async def _emit(self, kind: str, **fields: Any) -> None:
        event = {"type": kind, "event_id": new_id("event_"), **fields}
        try:
            await self._socket.send_text(msgspec.json.encode(event).decode())
        except (WebSocketDisconnect, RuntimeError):
            self._open = False

    async def _handle(self, event: ClientEvent) -> None:
        match event.type:
            case "session.update" | "transcription_session.update":
                if event.session is None:
                    raise required("session")
                await self._update(self._session.updated(event.session))
            case "input_audio_buffer.append":
                await self._append(event.audio)
            case "input_audio_buffer.commit":
                await self._connect()
                await self._items.append(self._flush_audio())
                await self._items.commit(announce=not event.final)
                if event.final:
                    await self._items.drain()
                    self._open = False
                    with contextlib.suppress(WebSocketDisconnect, RuntimeError):
                        await self._socket.close(1000)
            case "input_audio_buffer.clear":
                self._flush_audio()
                self._decoder = None
                self._items.clear()
                await self._emit("input_audio_buffer.cleared")
            case kind:
                raise ServeError(f"a transcription session has no event {kind!r}", field="type")

    async def _update(self, session: SessionConfig) -> None:
        """Apply new settings. Audio that came under the old ones is flushed first."""
        old = self._session
        collect_notices()
        if session.transcription != old.transcription:
            await self._connect(session.transcription)
        if (session.format, session.turn_detection) != (old.format, old.turn_detection):
            speaking = self._detector.speaking if self._detector else self._in_mid_turn
            await self._items.append(self._flush_audio())
            self._decoder, self._detector, self._in_mid_turn = None, None, speaking
        self._session = session
        await self._emit("session.updated", session=session.to_json(self._id), **notices_field())

    async def _connect(self, changed: TranscriptionConfig | None = None) -> None:
        """Connect to the model if not connected, or to the one that `changed` names.

        After its worker has died, this reloads it.
        """
        if not changed and self._items.connected:
            return
        # A microphone sends ten appends a second, and each try may start a process.
        if not changed and self._connect_error and time.monotonic() < self._retry_at:
            raise self._connect_error
        wanted = changed or self._session.transcription
        try:
            await self._items.connect(
                await self._router.registry.find_for("speech", wanted.model), wanted.options()
            )
        except ServeError as error:
            if not changed:
                self._connect_error, self._retry_at = error, time.monotonic() + _RETRY_SECONDS
            raise
        self._connect_error = None

    async def _append(self, audio: Raw) -> None:
        """Decode an append's audio, and pass it on in slices."""
        text = memoryview(audio)
        if bytes(text[:1]) != b'"':
            raise ServeError("`audio` is required, as base64", field="audio")
        try:
            data = (await asyncio.to_thread(data_uri.decode, text, CancelToken())).getvalue()
        except ServeError as error:
            raise ServeError(f"`audio`: {error}", field="audio") from None
        if len(data) > _MAX_APPEND_BYTES:
            raise ServeError("`audio` is over 15 MiB: send it in several appends", field="audio")
        for start in range(0, len(data), _SLICE_BYTES):
            await self._connect()
            # Not on the media pool, where a long clip could keep captions waiting.
            for part in await asyncio.to_thread(self._convert, data[start : start + _SLICE_BYTES]):
                if isinstance(part, bytes):
                    # The worker may have gone meanwhile, and no item would report this audio lost.
                    await self._connect()
                    await self._items.append(part)
                else:
                    await self._on_turn_boundary(part.started, part.ms)

    async def _on_turn_boundary(self, started: bool, ms: int) -> None:
        """Report that speech started or stopped. A stop commits the item."""
        name, key = ("started", "audio_start_ms") if started else ("stopped", "audio_end_ms")
        await self._emit(
            f"input_audio_buffer.speech_{name}", item_id=self._items.open.id, **{key: ms}
        )
        if not started:
            await self._items.commit()

    def _convert(self, data: bytes) -> list[Any]:
        """Resample audio, and split it at turn boundaries if turn detection is on."""
        from mlxserve.media.microphone import LiveAudioDecoder, TurnDetector

        audio_format, detection = self._session.format, self._session.turn_detection
        self._decoder = self._decoder or LiveAudioDecoder(
            audio_format.type, audio_format.sample_rate
        )
        if detection and not self._detector:
            spans = detection.prefix_padding_ms, detection.silence_duration_ms
            self._detector = TurnDetector(
                detection.threshold, *spans, self._elapsed_bytes, self._in_mid_turn
            )
        pcm = self._decoder.convert(data)
        self._elapsed_bytes += len(pcm)
        return self._detector.split(pcm) if self._detector else [pcm]

    def _flush_audio(self) -> bytes:
        """Return the open item's audio that the resampler and the detector still hold."""
        self._in_mid_turn = False
        turn = self._detector.flush() if self._detector else b""
        return turn + (self._decoder.flush() if self._decoder else b"")
