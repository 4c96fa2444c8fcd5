"""Runs chat and completion requests on a model's worker."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine

from mlxserve.hub.catalog.entry import Entry
from mlxserve.media.item import Loaded
from mlxserve.media.job import MediaJob
from mlxserve.media.loader import Audience, MediaLoader
from mlxserve.protocol import wire
from mlxserve.protocol.client import CLIENT
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.events import Done, Event, Finished, Heartbeat, Output, Started
from mlxserve.protocol.notices import add_notice
from mlxserve.protocol.parts import Part, Source, digests
from mlxserve.protocol.request import Request
from mlxserve.router.metrics import Metrics, note
from mlxserve.router.process.handle import Channel
from mlxserve.router.process.retry import retried, retried_stream
from mlxserve.router.residency.resident import Resident, State, result_of
from mlxserve.router.tasks.changing_lines import without_changing_lines
from mlxserve.router.tasks.defaults import with_defaults
from mlxserve.router.tasks.earlier_media import admit_media, source_left_out
from mlxserve.router.tasks.gate import check_limits, require
from mlxserve.router.tasks.narration import Narrator
from mlxserve.router.tasks.workers import WorkerClient
from mlxserve.settings.sources import Config

# A quiet request gives a Heartbeat this often, at which its stream can send a keep-alive.
HEARTBEAT_SECONDS = 0.5
# A stream's first event commits it to a 200. A wait for room stays silent for this long, so that
# with the default --queue-timeout it can still end in a real 503.
SILENT_QUEUE_SECONDS = 65.0


class GenerationClient:
    """The front's side of the generation task."""

    def __init__(
        self,
        config: Config,
        workers: WorkerClient,
        media: MediaLoader,
        narrator: Narrator,
        metrics: Metrics,
    ) -> None:
        self._config = config
        self._workers = workers
        self._media = media
        self._narrator = narrator
        self._metrics = metrics

    def generate(self, entry: Entry, request: Request) -> AsyncGenerator[Event, None]:
        """Stream a request's events. Closing the generator, at any point, cancels the request."""
        check_limits(request, self._config.settings())
        note(entry.id)
        request = request.sent_by(CLIENT.get())
        events = retried_stream(lambda: self._generate(entry, request))
        return self._metrics.record_generation(entry.id, events)

    async def count_tokens(self, entry: Entry, request: Request) -> int:
        """Return the length of the prompt in tokens, without loading the weights."""

        async def attempt() -> int:
            async with self._prepare(entry, request) as (*_, prepared):
                return prepared.prompt_tokens

        check_limits(request, self._config.settings())
        request = request.sent_by(CLIENT.get())
        return await retried(attempt)

    async def context_length(self, entry: Entry) -> int:
        """Return the most tokens in a prompt and its reply, without loading the weights."""
        require(entry, "chat")
        return (await self._workers.describe(entry)).context_length or 0

    async def render(self, entry: Entry, request: Request) -> str:
        """Return the prompt as the chat template writes it."""
        check_limits(request, self._config.settings())
        async with self._with_defaults_and_media(entry, request) as (decoded, _):
            return (await self._workers.ask(entry, wire.Render(decoded), wire.TextResult)).text

    async def _generate(self, entry: Entry, request: Request) -> AsyncGenerator[Event, None]:
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(self._workers.expect_load(entry))
            prepared = self._prepare(entry, request)
            resident, channel, job, _ = await stack.enter_async_context(prepared)
            if resident.state is not State.LOADED:
                loading = self._workers.ensure_loaded(resident)
                async with contextlib.aclosing(_heartbeats(loading, resident)) as heartbeats:
                    async for heartbeat in heartbeats:
                        yield heartbeat
            channel.send(wire.Start())
            event: Event | None = None
            while not isinstance(event, Done):
                event = await _event_or_heartbeat(channel)
                if isinstance(event, Started) and not resident.has_cache_memory.is_set():
                    # The event is kept back meanwhile, so that a stream can still get a 503.
                    waiting = self._workers.wait_for_cache_memory(resident)
                    async with contextlib.aclosing(_heartbeats(waiting, resident)) as heartbeats:
                        async for heartbeat in heartbeats:
                            yield heartbeat
                if job and isinstance(event, Output | Finished):
                    # Prefill is over, and the worker has let go of the pixels.
                    job.close()
                    job = None
                if isinstance(event, Done):
                    self._workers.record_success(entry)
                yield event

    @contextlib.asynccontextmanager
    async def _prepare(
        self, entry: Entry, request: Request
    ) -> AsyncIterator[tuple[Resident, Channel, MediaJob | None, wire.Prepared]]:
        """Send the request and its media to the worker, which validates and tokenizes them.

        This needs no weights, so a bad request gets its status code and evicts nothing.
        """
        async with (
            self._with_defaults_and_media(entry, request) as (decoded, job),
            self._workers.connect(entry) as (resident, channel),
        ):
            wanted = {digest for part in decoded.media for digest in digests(part)}
            while job and job.content:
                digest, content = job.content.popitem()
                if digest in wanted:
                    await channel.ask(wire.Attach(digest, bytes(content)), wire.Accepted)
            prepared = await channel.ask(wire.Prepare(decoded), wire.Prepared)
            for notice in prepared.notices:
                add_notice(notice)
            yield resident, channel, job, prepared

    @contextlib.asynccontextmanager
    async def _with_defaults_and_media(
        self, entry: Entry, request: Request
    ) -> AsyncIterator[tuple[Request, MediaJob | None]]:
        """Apply the model's defaults to a request, and fetch and decode its media.

        The media's memory is reserved until the block ends. No lease is held meanwhile: a request
        that has media memory may be waiting to evict this model, and the two would deadlock.
        """
        require(entry, "chat")
        settings = entry.settings(self._config)
        request = without_changing_lines(request)
        request = with_defaults(admit_media(entry.id, request, entry.unsupported_inputs), settings)
        if not request.parts(Source):
            yield request, None
            return
        opened = await self._workers.describe(entry)
        request = admit_media(entry.id, request, opened.unsupported_inputs)
        sources = request.parts(Source)
        with contextlib.closing(self._media.job()) as job:
            vision_spec = None if "image" in opened.unsupported_inputs else opened.vision_spec
            audience = Audience(vision_spec, opened.context_length, self._narrator.transcriber)
            loaded = await self._media.load(job, sources, settings, audience)
            yield request.with_media(map(_as_parts, sources, loaded)), job


def _as_parts(source: Source, loaded: Loaded) -> list[Part]:
    """Return what stands for a source in the prompt."""
    if isinstance(loaded, ServeError):
        return [source_left_out(source, loaded.message)]
    if isinstance(loaded, list):
        return loaded
    return [loaded]


async def _event_or_heartbeat(channel: Channel) -> Event:
    try:
        async with asyncio.timeout(HEARTBEAT_SECONDS):
            event = await channel.receive()
    except TimeoutError:
        return Heartbeat()
    assert isinstance(event, Event)
    return event


async def _heartbeats(
    wait: Coroutine[None, None, None], resident: Resident
) -> AsyncGenerator[Heartbeat, None]:
    """Wait for a model's weights or memory, yielding heartbeats that keep the connection open."""
    silent_until = time.monotonic() + SILENT_QUEUE_SECONDS
    waiting = asyncio.create_task(wait)
    try:
        while True:
            await asyncio.wait([waiting], timeout=HEARTBEAT_SECONDS)
            if waiting.done():
                break
            has_room = resident.others_shrunk.is_set() and resident.has_cache_memory.is_set()
            if has_room or time.monotonic() > silent_until:
                yield Heartbeat()
        waiting.result()
    finally:
        # Retrieve the error of a wait that failed after the caller left, or asyncio logs it.
        result_of(waiting)
        waiting.cancel()
