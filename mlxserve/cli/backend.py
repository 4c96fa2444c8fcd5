"""Where `run` gets its answers: from a running server that has the model, or from its own copy."""

import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator

import httpx
import msgspec

from mlxserve.cli.answer import aside
from mlxserve.cli.conversation import Conversation, Json
from mlxserve.cli.served import ServedModel, error_in
from mlxserve.cli.terminal import note, one_line
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.errors import ServeError, describe
from mlxserve.protocol.events import Delta, Done, Event, Finished, ReasoningDelta
from mlxserve.protocol.notices import Notice, add_notice, collect_notices
from mlxserve.router.router import Router


class Backend:
    """One model for `run`. The router starts no worker while the server can do the work."""

    def __init__(self, router: Router, entry: Entry, served: ServedModel | None) -> None:
        self.router = router
        self.entry = entry
        self._served = served

    async def aclose(self) -> None:
        if self._served:
            await self._served.aclose()
        await self.router.close()

    async def load(self) -> None:
        """Have the weights in memory before the first question is typed."""
        aside(f"Loading {one_line(self.entry.id)}")
        if self._served:
            async with self._or_own_copy(Conversation()):
                await self._served.call("/models/load", {})
                return
        await self.router.workers.load(self.entry)

    async def check(self, conversation: Conversation) -> None:
        """Raise if the model cannot take this conversation and its media."""
        if self._served:
            async with self._or_own_copy(conversation):
                await self._served.call("/v1/chat/completions/input_tokens", conversation.body())
                return
        await self.router.generation.count_tokens(self.entry, conversation.request())

    async def generate(self, conversation: Conversation) -> AsyncGenerator[Event, None]:
        """Stream an answer's events, and print its notices. Closing the generator cancels it."""
        notices, num_printed = collect_notices(), 0
        async with contextlib.aclosing(self._generate(conversation)) as events:
            async for event in events:
                for notice in notices[num_printed:]:
                    note(f"Warning: {conversation.describe(notice)}")
                num_printed = len(notices)
                yield event

    async def _generate(self, conversation: Conversation) -> AsyncGenerator[Event, None]:
        if self._served:
            async with self._or_own_copy(conversation):
                async with contextlib.aclosing(_stream(self._served, conversation)) as events:
                    async for event in events:
                        yield event
                return
        own = self.router.generation.generate(self.entry, conversation.request())
        async with contextlib.aclosing(own):
            async for event in own:
                yield event

    @contextlib.asynccontextmanager
    async def _or_own_copy(self, conversation: Conversation) -> AsyncIterator[None]:
        """Give up on a server that has stopped, or that may not read an attachment.

        Both show before any text does. The caller then goes on after the block.
        """
        try:
            yield
            return
        except httpx.ConnectError:
            aside("The server has stopped, so this uses its own copy of the model")
        except httpx.HTTPError as error:
            raise ServeError(f"the server's answer broke off ({describe(error)})") from None
        except ServeError as error:
            if not conversation.is_linked(error.field):
                raise
            aside("The server did not read an attachment, so this uses its own copy of the model")
        assert self._served
        await self._served.aclose()
        self._served = None


async def _stream(served: ServedModel, conversation: Conversation) -> AsyncGenerator[Event, None]:
    """Stream a completion from the server, and turn its chunks back into events."""
    path = "/v1/chat/completions" if conversation.raw is None else "/v1/completions"
    body = conversation.body() | {"stream": True, "stream_options": {"include_usage": True}}
    async with served.stream(path, body) as response:
        # Not `aiter_lines`, which also splits at characters that an answer may hold, as U+2028.
        pending = b""
        async for received in response.aiter_bytes():
            *frames, pending = (pending + received).split(b"\n\n")
            for data in (frame.removeprefix(b"data: ") for frame in frames):
                if data.startswith(b"{"):
                    for event in _events(json.loads(data)):
                        yield event


def _events(chunk: Json) -> Iterator[Event]:
    if "error" in chunk:
        raise error_in(chunk)
    for notice in chunk.get("notices", []):
        add_notice(msgspec.convert(notice, Notice))
    for choice in chunk["choices"]:
        delta = choice.get("delta", {})
        if reasoning := delta.get("reasoning_content"):
            yield ReasoningDelta(0, reasoning)
        if text := delta.get("content") or choice.get("text"):
            yield Delta(0, text)
        if choice["finish_reason"]:
            yield Finished(0, choice["finish_reason"])
    if usage := chunk.get("usage"):
        timings = chunk["timings"]
        yield Done(
            prompt_tokens=usage["prompt_tokens"],
            cached_tokens=timings["cache_n"],
            completion_tokens=usage["completion_tokens"],
            prompt_seconds=timings["prompt_ms"] / 1000,
            completion_seconds=timings["predicted_ms"] / 1000,
            reasoning_tokens=usage["completion_tokens_details"]["reasoning_tokens"],
            drafted_tokens=timings["draft_n"],
            accepted_tokens=timings["draft_n_accepted"],
        )
