"""Gets a conversation its answers, and keeps its models ready for the next."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable

from msgspec.structs import replace

from mlxserve.api.dialects.realtime import models
from mlxserve.api.dialects.realtime.history import Item
from mlxserve.api.dialects.realtime.items import ItemTracker
from mlxserve.api.dialects.realtime.prompt import build_request
from mlxserve.api.dialects.realtime.response import Answer
from mlxserve.api.dialects.realtime.session import SessionConfig
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.capabilities import TaskName
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.events import Delta, Event, Finished
from mlxserve.protocol.notices import collect_notices, notify
from mlxserve.router.metrics import NOTES
from mlxserve.router.record import RECORD, RequestRecord
from mlxserve.router.router import Router
from mlxserve.router.tasks.holding import ModelHold
from mlxserve.system.fault_log import log_fault


class Answerer:
    """Runs a conversation's chat model, and chooses its voice."""

    def __init__(self, router: Router, heard: ItemTracker, record: RequestRecord) -> None:
        self._router = router
        self._record = record
        self._heard = heard
        self._hold = ModelHold(router.workers)
        # The ids of the last models that were found, and the settings that named them.
        self._chosen: dict[TaskName, tuple[object, str]] = {}
        self._warming: asyncio.Task[None] | None = None
        self._to_prefill: tuple[SessionConfig, list[Item]] | None = None

    async def answer(self, session: SessionConfig, items: list[Item]) -> Answer:
        """Start the answer to these items."""
        self._to_prefill = None
        chat, voice_model = await self._hold_models(session)
        request = await build_request(self._router, chat, session, items)
        return Answer(self._router.generation.generate(chat, request), voice_model)

    async def read_aloud(self, session: SessionConfig, text: str) -> Answer:
        """Return an answer that is this text, for which no chat model is needed."""

        async def events() -> AsyncGenerator[Event, None]:
            yield Delta(0, text)
            yield Finished(0, "stop")

        voice_model = await models.find_voice_model(self._router, session.audio.output)
        self._record.serve_live(voice_model.task, voice_model.id)
        return Answer(events(), voice_model)

    async def find_voice_model(self, session: SessionConfig) -> Entry | None:
        """The model that is to speak. If audio is wanted and there is none, a notice says why."""
        if not session.wants_audio:
            return None
        output = session.audio.output
        find = functools.partial(models.find_voice_model, self._router, output)
        try:
            return await self._same_as_before("tts", (output.model, output.voice), find)
        except ServeError as error:
            _notify_of_no_voice(error)
            return None

    def warm_up(self, session: SessionConfig, items: list[Item]) -> None:
        """In the background, load the models and put these items in the prefix cache."""
        self._to_prefill = session, items
        if self._warming is None or self._warming.done():
            self._warming = asyncio.create_task(self._prefill_latest())

    async def close(self) -> None:
        if self._warming:
            self._warming.cancel()
            await asyncio.wait([self._warming])
            self._warming = None
        await self._hold.release()

    async def _prefill_latest(self) -> None:
        # The answer repeats whatever is worth reporting, an error too.
        NOTES.set(None)
        RECORD.set(None)
        collect_notices()
        while self._to_prefill:
            (session, items), self._to_prefill = self._to_prefill, None
            try:
                await self._prefill(session, items)
            except ServeError:
                continue
            except Exception as error:
                log_fault(error, "prefilling a conversation")

    async def _prefill(self, session: SessionConfig, items: list[Item]) -> None:
        chat, _ = await self._hold_models(session)
        request = await build_request(self._router, chat, session, items)
        events = self._router.generation.generate(chat, replace(request, max_tokens=0))
        async with contextlib.aclosing(events):
            async for _event in events:
                pass

    async def _same_as_before(
        self, task: TaskName, named_by: object, find: Callable[[], Awaitable[Entry]]
    ) -> Entry:
        """Find a model once, and afterwards by its id.

        That needs no scan of the folders, and a pull cannot make "the only one" ambiguous.
        """
        if task in self._chosen and self._chosen[task][0] == named_by:
            with contextlib.suppress(ServeError):
                return await self._router.registry.find(self._chosen[task][1])
        entry = await find()
        self._chosen[task] = named_by, entry.id
        return entry

    async def _hold_models(self, session: SessionConfig) -> tuple[Entry, Entry | None]:
        """Keep the chat model and the voice in memory. The speech model's stream keeps that one."""
        find = functools.partial(models.find_chat_model, self._router, session)
        chat = await self._same_as_before("chat", session.model, find)
        together = [chat]
        if self._heard.entry:
            together.append(self._heard.entry)
        models.require_room(self._router, together)
        voice_model = await self.find_voice_model(session)
        if voice_model:
            try:
                models.require_room(self._router, [*together, voice_model])
            except ServeError as error:
                _notify_of_no_voice(error)
                voice_model = None
        held = [chat, voice_model] if voice_model else [chat]
        self._hold.keep(held)
        for entry in held:
            self._record.serve_live(entry.task, entry.id)
        return chat, voice_model


def _notify_of_no_voice(error: ServeError) -> None:
    notify(f"answers are in text: {error.message}", "output_modalities")
