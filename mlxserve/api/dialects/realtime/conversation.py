"""A conversation: keeps its history, and decides when a response starts and stops."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from mlxserve.api.dialects.options import required
from mlxserve.api.dialects.realtime import models
from mlxserve.api.dialects.realtime.answers import Answerer
from mlxserve.api.dialects.realtime.audio_input import AudioInput
from mlxserve.api.dialects.realtime.client_events import ClientEvent, ClientItem
from mlxserve.api.dialects.realtime.events import EventSender, ProtocolError
from mlxserve.api.dialects.realtime.history import Content, History, Item, to_messages
from mlxserve.api.dialects.realtime.items import TurnObserver
from mlxserve.api.dialects.realtime.prompt import text_to_read
from mlxserve.api.dialects.realtime.response import Answer, Response
from mlxserve.api.dialects.realtime.session import SessionConfig
from mlxserve.api.dialects.realtime.updates import Update
from mlxserve.protocol.errors import Fault, ServeError, field_error
from mlxserve.protocol.notices import add_notice, notices, notices_field
from mlxserve.protocol.request import ChatPrompt, Request
from mlxserve.router.router import Router

_MAX_RESPONSES = 8


class Conversation(TurnObserver):
    """Handles the events that only a conversation has, and answers the user's turns."""

    def __init__(
        self, router: Router, events: EventSender, audio: AudioInput, session: SessionConfig
    ) -> None:
        super().__init__()
        self._router = router
        self._events = events
        self._audio = audio
        self.session = session
        self.answerer = Answerer(router, audio.items, events.record)
        self._history = History()
        self._responses: dict[Response, asyncio.Task[None]] = {}
        # The ids of the turns that the detector ended, until they are transcribed.
        self._detected_turns: set[str] = set()
        # Whether the user has said something that no response has seen.
        self._owes_answer = False
        self._has_warmed_up = False
        self._closed = False

    async def handle(self, event: ClientEvent) -> None:
        match event.type:
            case "conversation.item.create":
                await self._create_item(event)
            case "conversation.item.retrieve":
                code = "item_retrieve_invalid_item_id"
                item = self._history.require(event.item_id, "item_id", code)
                await self._events.send("conversation.item.retrieved", item=item.to_json())
            case "conversation.item.delete":
                code = "item_delete_invalid_item_id"
                self._history.items.remove(self._history.require(event.item_id, "item_id", code))
                await self._events.send("conversation.item.deleted", item_id=event.item_id)
            case "conversation.item.truncate":
                await self._truncate(event)
            case "response.create":
                await self._create_response(event)
            case "response.cancel":
                await self._cancel_response(event.response_id)
            case kind:
                raise ServeError(f"a conversation has no event {kind[:100]!r}", field="type")

    async def close(self) -> None:
        self._closed = True
        running = list(self._responses.values())
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        await self.answerer.close()

    async def finish_answering(self) -> None:
        """Wait until no response is in progress."""
        while self._responses:
            await asyncio.wait(self._responses.values())

    def on_audio(self) -> None:
        """Audio has come. The first since a commit by the client sets the models prefilling."""
        if not self._has_warmed_up:
            self._has_warmed_up = True
            self._prefill("")

    async def on_speech_started(self) -> None:
        detection = self.session.audio.input.turn_detection
        response = self._active_response()
        if response and detection and detection.interrupt_response:
            await self._stop(response, "turn_detected")
            # If this proves to be a cough, a question that got no word of its answer still stands.
            self._owes_answer = detection.create_response and not response.output.items
        self._prefill("")

    def on_preview(self, transcript: str) -> None:
        # If the turn has ended meanwhile, its answer is about to start.
        if self._audio.is_speaking:
            self._prefill(transcript)

    def on_committed(self, item_id: str, by_detector: bool) -> str | None:
        item = Item("message", item_id, "in_progress", "user", [Content("input_audio")])
        self._history.items.append(item)
        if by_detector:
            self._detected_turns.add(item_id)
        elif self.session.audio.input.turn_detection is None:
            self._has_warmed_up = False
        return self._history.id_before(item)

    def on_transcribed(self, item_id: str, transcript: str) -> None:
        item = self._history.find(item_id)
        if item:
            item.content[0].text, item.status = transcript, "completed"
        detection = self.session.audio.input.turn_detection
        if item_id in self._detected_turns and detection and detection.create_response:
            self._owes_answer = self._owes_answer or bool(transcript.strip())
        self._detected_turns.discard(item_id)
        self._answer_if_owed()

    def _prefill(self, transcript: str) -> None:
        """Prefill the history, and the start of a user's message after it."""
        # Some templates refuse a chat without a question.
        turn = Item("message", role="user", content=[Content("input_audio", transcript or "…")])
        self.answerer.warm_up(self.session, [*self._history.items, turn])

    def _answer_if_owed(self) -> None:
        """Answer the user's turns, unless they are still talking or an answer is."""
        is_users_turn = self._audio.is_speaking or self._detected_turns
        if self._owes_answer and not (is_users_turn or self._active_response() or self._closed):
            prepare = functools.partial(self._answer, self.session, list(self._history.items))
            self._start(self.session, prepare, self._history)

    async def _create_item(self, event: ClientEvent) -> None:
        if event.item is None:
            raise required("item")
        if self._history.find(event.item.id) or event.item.id == self._audio.items.open.id:
            raise field_error("item.id", "is the id of an item that is there already")
        previous = None
        if event.previous_item_id not in (None, "root"):
            previous = self._history.require(event.previous_item_id, "previous_item_id")
        item = await self._read_item(event.item, "item")
        if event.previous_item_id == "root":
            self._history.items.insert(0, item)
        else:
            self._history.insert(item, after=previous)
        fields = {"previous_item_id": self._history.id_before(item), "item": item.to_json()}
        await self._events.send("conversation.item.added", **fields, **notices_field())
        await self._events.send("conversation.item.done", **fields)
        await self._trim_history()

    async def _read_item(self, given: ClientItem, where: str) -> Item:
        """Translate an item, transcribe its audio, and check its pictures."""
        if given.type == "item_reference":
            raise field_error(f"{where}.type", "can be a reference only in a response's `input`")
        item = given.neutral(where)
        for index, part in enumerate(given.content or []):
            if part.needs_transcript:
                field = f"{where}.content[{index}].audio"
                item.content[index].text = await self._audio.transcribe(part.audio, field)
        if any(part.picture for part in item.content):
            # Refused now, a bad picture cannot fail every later response.
            chat = await models.find_chat_model(self._router, self.session)
            request = Request(prompts=[ChatPrompt(to_messages([item]))])
            await self._router.generation.count_tokens(chat, request)
        return item

    async def _trim_history(self) -> None:
        for item in self._history.trim(self._router.settings):
            await self._events.send("conversation.item.deleted", item_id=item.id)

    async def _truncate(self, event: ClientEvent) -> None:
        item = self._history.require(event.item_id, "item_id", "item_truncate_invalid_item_id")
        if event.audio_end_ms is None:
            raise required("audio_end_ms")
        if not item.passages:
            raise field_error("item_id", "is not an answer that the server spoke")
        response = self._active_response()
        if response and item.status == "in_progress":
            await self._stop(response, "client_cancelled")
        item.truncate(event.audio_end_ms)
        await self._events.send(
            "conversation.item.truncated",
            item_id=item.id,
            content_index=event.content_index,
            audio_end_ms=event.audio_end_ms,
        )
        if self._audio.is_speaking:
            self._prefill("")

    async def _create_response(self, event: ClientEvent) -> None:
        options = event.response_options()
        update = Update(self.session, event.response_settings())
        await models.check_voice(self._router, update)
        if update.errors:
            raise update.errors[0]
        session = update.session
        session.neutral_tools()
        items = list(self._history.items)
        text = None
        if options.input is not None:
            items = [await self._read_input(*pair) for pair in enumerate(options.input)]
            if session.wants_audio:
                text = text_to_read(session.instructions, items)
        history = None if options.conversation == "none" else self._history
        if history and self._active_response():
            message = "a response is in progress: wait for `response.done`, or cancel it"
            raise ProtocolError(message, "conversation_already_has_active_response")
        if len(self._responses) >= _MAX_RESPONSES:
            raise ServeError(f"{_MAX_RESPONSES} responses are in progress", Fault.BUSY)
        earlier_notices = notices()

        async def prepare() -> Answer:
            for notice in earlier_notices:
                add_notice(notice)
            if text is None:
                return await self._answer(session, items)
            return await self.answerer.read_aloud(session, text)

        self._start(session, prepare, history, options.metadata)

    async def _read_input(self, index: int, given: ClientItem) -> Item:
        where = f"response.input[{index}]"
        if given.type == "item_reference":
            return self._history.require(given.id, f"{where}.id")
        return await self._read_item(given, where)

    async def _answer(self, session: SessionConfig, items: list[Item]) -> Answer:
        # A client asks for a response right after its commit, before there is a transcript.
        await self._audio.items.drain()
        await self._trim_history()
        # One message is the instructions.
        limit = max(self._router.settings.max_messages - 1, 1)
        return await self.answerer.answer(session, items[-limit:])

    def _start(
        self,
        session: SessionConfig,
        prepare: Callable[[], Awaitable[Answer]],
        history: History | None,
        metadata: dict[str, Any] | None = None,
    ) -> None:
        if history:
            self._owes_answer = False
            self._detected_turns.clear()
        response = Response(self._router, self._events, session, history, metadata)
        task = asyncio.create_task(response.run(prepare))
        self._responses[response] = task
        task.add_done_callback(lambda _: self._on_response_done(response))

    def _on_response_done(self, response: Response) -> None:
        del self._responses[response]
        self._answer_if_owed()

    def _active_response(self) -> Response | None:
        """The response that is writing to the history. There is at most one."""
        for response in self._responses:
            if not (response.is_out_of_band or response.is_over):
                return response
        return None

    async def _cancel_response(self, response_id: str | None) -> None:
        response = self._active_response()
        if response_id:
            response = next((each for each in self._responses if each.id == response_id), None)
        if response is None:
            raise ProtocolError("no such response is in progress", "response_cancel_not_active")
        await self._stop(response, "client_cancelled")

    async def _stop(self, response: Response, reason: str) -> None:
        """Cancel a response, and wait until its last event is sent."""
        response.cancel(reason)
        await asyncio.wait([self._responses[response]])
