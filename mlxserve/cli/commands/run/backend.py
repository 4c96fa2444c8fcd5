"""Where `run` gets its answers: from a running server that has the model, or from its own."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator
from dataclasses import replace
from typing import Self

import msgspec

from mlxserve.api.http_client import ApiClient, Json, NoAnswer
from mlxserve.cli.commands.run.answer import aside
from mlxserve.cli.commands.run.conversation import Conversation, user_message
from mlxserve.cli.commands.run.progress import ProgressLine
from mlxserve.cli.local_server import own_router, private_server
from mlxserve.cli.resolve import find_on_disk, with_model
from mlxserve.cli.running_server import ServedModel, find_served
from mlxserve.cli.terminal import note, one_line
from mlxserve.hub.catalog.catalog import Catalog, scan_known
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.variants import with_variants
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.events import Delta, Done, Event, Finished, NearMiss, ReasoningDelta, Started
from mlxserve.protocol.notices import Notice, add_notice, collect_notices
from mlxserve.router.router import Router
from mlxserve.router.tasks.gate import require
from mlxserve.settings.sources import Config

# These flags were given for the first model, and would not suit another.
_FOR_ONE_MODEL = ("adapter", "hostfile", "draft_model", "chat_template", "tool_format", "task")


class Backend:
    """A model for `run`: on a running server while that will do, or else on `router`'s."""

    _client: ApiClient

    def __init__(self, config: Config, router: Router, entry: Entry, use_running: bool) -> None:
        self.router = router
        self.entry = entry
        # The command line's settings, and the model that they name.
        self._config = config
        self._first = entry
        self._use_running = use_running
        # None once it uses its own server.
        self._served: ServedModel | None = None
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as on_failure:
            on_failure.push_async_callback(self._stack.aclose)
            self._stack.push_async_callback(self.router.close)
            if self._use_running:
                self._served = await find_served(self.router.config, self.entry)
            await self._connect()
            on_failure.pop_all()
        return self

    async def __aexit__(self, *details: object) -> None:
        await self._stack.aclose()

    async def load(self) -> None:
        """Have the weights in memory before the first question is typed."""
        aside(f"Loading {one_line(self.entry.id)}")
        await self._post("/models/load", {}, Conversation())

    def model_names(self) -> list[str]:
        """The names that `switch` takes."""
        config = self._for_another_model()
        entries = with_variants(scan_known(config), config).entries
        entries += [self._first, *self.router.registry.catalog.entries]
        usable = [entry for entry in entries if entry.task == "chat" and not entry.why_unloadable()]
        return list(dict.fromkeys(entry.id for entry in usable))

    async def switch(self, name: str) -> None:
        """Change to another model on disk. If it cannot chat, this one stays."""
        entry = self.router.registry.catalog.find(name)
        if entry and entry.key == self.entry.key and await self._switch_name(entry):
            return
        other = await self._open(name)
        # Before the new weights load, so that the two are never in memory together.
        old_stack = self._stack
        self.router, self.entry, self._stack = other.router, other.entry, other._stack
        self._served, self._client = other._served, other._client
        await asyncio.shield(old_stack.aclose())
        await self.load()

    async def check(self, conversation: Conversation) -> None:
        """Raise if the model cannot take this conversation and its media."""
        await self._post("/v1/chat/completions/input_tokens", conversation.body(), conversation)

    async def generate(self, conversation: Conversation) -> AsyncGenerator[Event, None]:
        """Stream an answer's events, and print its notices. Closing the generator cancels it."""
        path = "/v1/chat/completions" if conversation.raw is None else "/v1/completions"
        body = conversation.body() | {"stream": True, "stream_options": {"include_usage": True}}
        collect_notices()
        while True:
            try:
                with ProgressLine() as progress:
                    body["return_progress"] = progress.is_shown
                    async with contextlib.aclosing(self._client.stream(path, body)) as chunks:
                        async for chunk in chunks:
                            progress.take(chunk)
                            for notice in msgspec.convert(chunk.get("notices", []), list[Notice]):
                                add_notice(notice)
                                progress.erase()
                                note(f"Warning: {conversation.describe(notice)}")
                            for event in _events(chunk):
                                progress.close()
                                yield event
                return
            except ServeError as error:
                await self._fall_back_or_raise(error, conversation)

    async def _switch_name(self, entry: Entry) -> bool:
        """Change to another name of the same worker, unless the running server lacks it."""
        require(entry, "chat")
        name = entry.id
        if self._served:
            served = await find_served(self.router.config, entry)
            if served is None:
                return False
            name = served.name
        self.entry, self._client.model = entry, name
        return True

    async def _open(self, name: str) -> "Backend":
        """Connect to another model, and see that it takes a message. No weights are loaded."""
        if Catalog([self._first]).find(name):
            config = self._config
        else:
            config = with_model(self._for_another_model(), name)
            require(find_on_disk(name, config), "chat")
        router, entry = own_router(config, "chat")
        async with contextlib.AsyncExitStack() as on_failure:
            other = Backend(self._config, router, entry, self._use_running)
            await on_failure.enter_async_context(other)
            await other.check(Conversation(messages=[user_message("Hi", [])]))
            on_failure.pop_all()
        return other

    def _for_another_model(self) -> Config:
        given = self._config.given
        return replace(
            self._config, given={name: given[name] for name in given.keys() - _FOR_ONE_MODEL}
        )

    async def _post(self, path: str, body: Json, conversation: Conversation) -> None:
        try:
            await self._client.post(path, body)
        except ServeError as error:
            await self._fall_back_or_raise(error, conversation)
            await self._client.post(path, body)

    async def _connect(self) -> None:
        served = self._served
        if served is None:
            served = await self._stack.enter_async_context(private_server(self.router))
            served = replace(served, name=self.entry.id)
        self._client = await self._stack.enter_async_context(served.connect())

    async def _fall_back_or_raise(self, error: ServeError, conversation: Conversation) -> None:
        """Leave a running server that has stopped, or that may not read an attachment.

        Both show before any text does, so the request can be sent again.
        """
        if self._served is None:
            raise error
        if isinstance(error, NoAnswer) and error.is_absent:
            aside("The server has stopped, so this uses its own copy of the model")
        elif conversation.is_linked(error.field):
            aside("The server did not read an attachment, so this uses its own copy of the model")
        else:
            raise error
        self._served = None
        await self._connect()


def _events(chunk: Json) -> Iterator[Event]:
    """Turn a chunk of a streamed completion back into the events that it was made of."""
    if "frame_times" in chunk:
        yield Started(prompt_tokens=0, clips=chunk["frame_times"])
    for choice in chunk["choices"]:
        delta = choice.get("delta", {})
        if delta.get("reasoning_content"):
            yield ReasoningDelta(0, delta["reasoning_content"])
        text = delta.get("content") or choice.get("text")
        if text:
            yield Delta(0, text)
        if choice["finish_reason"]:
            yield Finished(0, choice["finish_reason"])
    usage = chunk.get("usage")
    if usage:
        timings = chunk["timings"]
        yield Done(
            prompt_tokens=usage["prompt_tokens"],
            cached_tokens=timings["cache_n"],
            completion_tokens=usage["completion_tokens"],
            prompt_seconds=timings["prompt_ms"] / 1000,
            completion_seconds=timings["predicted_ms"] / 1000,
            queue_seconds=timings["queue_ms"] / 1000,
            load_seconds=timings["load_ms"] / 1000,
            media_seconds=timings["media_ms"] / 1000,
            reasoning_tokens=usage["completion_tokens_details"]["reasoning_tokens"],
            drafted_tokens=timings["draft_n"],
            accepted_tokens=timings["draft_n_accepted"],
            disk_cached_tokens=timings["cache_disk_n"],
            near_miss=msgspec.convert(timings.get("near_miss"), NearMiss | None),
        )
