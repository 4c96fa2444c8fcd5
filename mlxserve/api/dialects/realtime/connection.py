"""One realtime WebSocket.

Its events are handled one at a time, so that a model that is behind slows the sender.
"""

import asyncio
from typing import Any

from msgspec.structs import replace
from starlette.status import WS_1008_POLICY_VIOLATION
from starlette.websockets import WebSocket

from mlxserve.api.dialects.answer import new_id
from mlxserve.api.dialects.options import required
from mlxserve.api.dialects.realtime import models
from mlxserve.api.dialects.realtime.audio_input import AudioInput, decode_audio
from mlxserve.api.dialects.realtime.client_events import ClientEvent, Envelope
from mlxserve.api.dialects.realtime.conversation import Conversation
from mlxserve.api.dialects.realtime.events import EventSender
from mlxserve.api.dialects.realtime.inbox import Inbox
from mlxserve.api.dialects.realtime.items import TurnObserver
from mlxserve.api.dialects.realtime.session import SessionConfig, SessionType
from mlxserve.api.dialects.realtime.updates import Update
from mlxserve.api.server.decoding import count_values, decode
from mlxserve.hub.names import stock_task
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.notices import collect_notices, notices_field, notify
from mlxserve.protocol.stages import Stage
from mlxserve.router.record import current_record, unrecorded
from mlxserve.router.router import Router

_TRANSCRIPTION = "audio.input.transcription"


async def serve_socket(router: Router, socket: WebSocket) -> None:
    """Accept a socket, and serve it until it closes or is cancelled."""
    # A browser closes a socket unless one of the subprotocols that it offered is chosen.
    offered = socket.scope.get("subprotocols") or [None]
    await socket.accept("realtime" if "realtime" in offered else offered[0])
    model, rate = socket.query_params.get("model"), router.settings.realtime_sample_rate
    if socket.query_params.get("intent") == "transcription":
        session = SessionConfig.opening("transcription", model, rate, detects_turns=True)
    elif model and await models.names_chat_model(router, model):
        session = SessionConfig.opening("realtime", model, rate, detects_turns=True)
    else:
        session = SessionConfig.opening("transcription", model, rate, detects_turns=False)
    record = current_record()
    record.enter(Stage.LIVE)
    events = EventSender(socket, record)
    try:
        async with record.cancellable():
            with unrecorded():
                await RealtimeConnection(router, Inbox(socket), events, session).run()
    except ServeError as error:
        await events.send("error", error=events.describe_failure(error, "the session"))
        await events.close(WS_1008_POLICY_VIOLATION, error.fault)


class RealtimeConnection:
    """A session: handles the client's events, and passes on those that are a conversation's."""

    def __init__(
        self, router: Router, inbox: Inbox, events: EventSender, session: SessionConfig
    ) -> None:
        self._router = router
        self._inbox = inbox
        self._events = events
        self._id = new_id("sess_")
        self._session = session
        self._audio = AudioInput(router, self._events, session)
        self._conversation: Conversation | None = None
        self._is_configured = False

    async def run(self) -> None:
        """Read and handle events until the client leaves or makes a final commit."""
        handling = asyncio.create_task(self._handle_events())
        reading = asyncio.create_task(self._inbox.fill())
        try:
            done, _ = await asyncio.wait([handling, reading], return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            handling.cancel()
            reading.cancel()
            await asyncio.wait([handling, reading])
            await self._end_conversation()
            await self._audio.close()
            # An error's traceback may refer to this object, whose voice detector holds megabytes.
            del self._audio

    async def _handle_events(self) -> None:
        collect_notices()
        await self._adopt(self._session)
        await self._send_session("session.created")
        while self._events.is_open:
            text, event_id = await self._inbox.take(), None
            collect_notices()
            try:
                if text is None:
                    raise ServeError("events are JSON, in text frames")
                await count_values(text, self._router.settings.json_values)
                event_id = decode(text, Envelope).event_id
                await self._handle(decode(text, ClientEvent), event_id)
            except Exception as error:
                await self._events.send_error(error, event_id)

    async def _handle(self, event: ClientEvent, event_id: Any) -> None:
        match event.type:
            case "session.update" | "transcription_session.update":
                await self._update(event, event_id)
            case "input_audio_buffer.append":
                await self._audio.append(await decode_audio(event.audio, "audio"))
                if self._conversation:
                    self._conversation.on_audio()
            case "input_audio_buffer.commit":
                await self._audio.commit(announce=not event.final)
                if event.final:
                    await self._finish()
            case "input_audio_buffer.clear":
                self._audio.clear()
                await self._events.send("input_audio_buffer.cleared")
            case _ if self._conversation:
                await self._conversation.handle(event)
            case kind:
                raise ServeError(
                    f"a transcription session has no event {kind[:100]!r}: "
                    "for a conversation, connect with a chat model as `model`",
                    field="type",
                )

    async def _finish(self) -> None:
        await self._audio.items.drain()
        if self._conversation:
            await self._conversation.finish_answering()
        await self._events.close()

    async def _update(self, event: ClientEvent, event_id: Any) -> None:
        """Apply what is valid in an update. Each value that is not gets an error or a notice."""
        if event.session is None:
            raise required("session")
        update = Update(await self._of_wanted_type(event.type, event.session), event.session)
        await self._check_transcription(update)
        if update.session.is_conversation:
            await models.check_chat(self._router, update)
            await models.check_voice(self._router, update)
        for error in update.errors:
            await self._events.send_error(error, event_id)
        if update.applied or not update.errors:
            await self._adopt(update.session)
            self._is_configured = True
            await self._send_session("session.updated")

    async def _of_wanted_type(self, event_type: str, fields: dict[str, Any]) -> SessionConfig:
        """The session to update, which is a new one if the update is for the other type."""
        current, model = self._session, fields.get("model")
        kind: SessionType = current.type
        if event_type.startswith("transcription") or fields.get("type") == "transcription":
            kind = "transcription"
        elif isinstance(model, str) and await models.names_chat_model(self._router, model):
            kind = "realtime"
        if kind == current.type:
            return current
        if self._is_configured:
            return replace(current, type=kind)
        rate = current.audio.input.format.rate
        return SessionConfig.opening(kind, None, rate, detects_turns=kind == "realtime")

    async def _check_transcription(self, update: Update) -> None:
        """Try the new speech model and its options, and take back those that it refuses."""
        while update.sets(_TRANSCRIPTION):
            wanted = update.session.audio.input.transcription
            if wanted == self._session.audio.input.transcription:
                return
            try:
                await self._audio.try_model(update.session)
                return
            except ServeError as error:
                is_default = stock_task(wanted.model or "whisper-1") == "speech"
                is_missing = error.fault is Fault.MODEL_NOT_FOUND
                if update.session.is_conversation and is_default and is_missing:
                    # Clients name a model unasked, and may never send it any audio.
                    notify(f"audio cannot be heard: {error.message}", error.field)
                    return
                path = f"{_TRANSCRIPTION}.{error.field}"
                is_option = error.field != "model" and update.sets(path)
                update.refuse(path if is_option else _TRANSCRIPTION, error)

    async def _adopt(self, session: SessionConfig) -> None:
        self._session = session
        await self._audio.configure(session)
        if not session.is_conversation:
            await self._end_conversation()
        elif self._conversation:
            self._conversation.session = session
        else:
            self._conversation = Conversation(self._router, self._events, self._audio, session)
            self._audio.items.observer = self._conversation

    async def _end_conversation(self) -> None:
        conversation, self._conversation = self._conversation, None
        if conversation:
            self._audio.items.observer = TurnObserver()
            await conversation.close()

    async def _send_session(self, kind: str) -> None:
        shown = self._session
        if self._conversation and not await self._conversation.answerer.find_voice_model(shown):
            shown = replace(shown, output_modalities=["text"])
        await self._events.send(kind, session=shown.to_json(self._id), **notices_field())
