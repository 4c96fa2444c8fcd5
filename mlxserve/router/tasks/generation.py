"""Runs chat and completion requests on a model's worker."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator

from msgspec.structs import replace

from mlxserve.hub.catalog.entry import Entry
from mlxserve.media.item import Loaded
from mlxserve.media.job import MediaJob
from mlxserve.media.loader import Audience, MediaLoader
from mlxserve.protocol import wire
from mlxserve.protocol.client import CLIENT
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.events import (
    Done,
    Event,
    Finished,
    Heartbeat,
    Output,
    Progressed,
    PromptProgress,
    StageChanged,
    Started,
)
from mlxserve.protocol.notices import add_notice
from mlxserve.protocol.parts import Part, Source, digests
from mlxserve.protocol.request import Request
from mlxserve.protocol.stages import Stage
from mlxserve.router.metrics import Metrics
from mlxserve.router.process.handle import Channel
from mlxserve.router.process.retry import retried, retried_stream
from mlxserve.router.record import RequestRecord, current_record
from mlxserve.router.residency.resident import Resident, State
from mlxserve.router.tasks.changing_lines import without_changing_lines
from mlxserve.router.tasks.defaults import with_adapter, with_defaults
from mlxserve.router.tasks.earlier_media import admit_media, source_left_out
from mlxserve.router.tasks.gate import check_limits, require
from mlxserve.router.tasks.heartbeats import HEARTBEAT_SECONDS, Pulse, Wait
from mlxserve.router.tasks.narration import Narrator
from mlxserve.router.tasks.workers import WorkerClient
from mlxserve.settings.sources import Config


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

    def generate(
        self, entry: Entry, request: Request, reports_progress: bool = False
    ) -> AsyncGenerator[Event, None]:
        """Stream a request's events. Closing the generator, at any point, cancels the request.

        StageChanged and PromptProgress are among them only with `reports_progress`.
        """
        check_limits(request, self._config.settings())
        record = current_record()
        record.serve(entry.id)
        request = request.sent_by(CLIENT.get())
        events = retried_stream(lambda: self._generate(entry, request, record, reports_progress))
        return self._metrics.record_generation(entry.id, events)

    async def count_tokens(self, entry: Entry, request: Request) -> int:
        """Return the length of the prompt in tokens, without loading the weights."""

        async def attempt() -> int:
            async with self._prepare(entry, request) as (*_, prepared):
                return prepared.prompt_tokens

        check_limits(request, self._config.settings())
        request = request.sent_by(CLIENT.get())
        current_record().serve(entry.id)
        return await retried(attempt)

    async def context_length(self, entry: Entry) -> int:
        """Return the most tokens in a prompt and its reply, without loading the weights."""
        require(entry, "chat")
        return (await self._workers.describe(entry)).context_length or 0

    async def render(self, entry: Entry, request: Request) -> str:
        """Return the prompt as the chat template writes it."""
        check_limits(request, self._config.settings())
        current_record().serve(entry.id)
        async with self._with_defaults_and_media(entry, request) as (decoded, _):
            return (await self._workers.ask(entry, wire.Render(decoded), wire.TextResult)).text

    async def _generate(
        self, entry: Entry, request: Request, record: RequestRecord, reports_progress: bool
    ) -> AsyncGenerator[Event, None]:
        record.restart()
        pulse = Pulse(record, reports_progress)
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(self._workers.expect_load(entry))
            preparing = stack.enter_async_context(self._prepare(entry, request))
            accepting = Wait(preparing, pulse, lambda: record.stage is Stage.MEDIA)
            async with accepting.heartbeats() as heartbeats:
                async for heartbeat in heartbeats:
                    yield heartbeat
            resident, channel, job, prepared = accepting.result
            record.prompt_tokens = prepared.prompt_tokens
            stack.enter_context(record.counting_with(channel.count_output))

            has_room = functools.partial(_has_room, resident)
            if resident.state is not State.LOADED:
                waiting = Wait(self._workers.ensure_loaded(resident), pulse, has_room)
                async with waiting.heartbeats() as heartbeats:
                    async for heartbeat in heartbeats:
                        yield heartbeat
            channel.send(wire.Start())
            # The engine takes it once its current step is over.
            while not isinstance(started := await _next_event(channel), Started):
                yield started
            if not resident.has_cache_memory.is_set():
                # `started` is kept back meanwhile, so that a stream can still get a 503.
                waiting = Wait(self._workers.wait_for_cache_memory(resident), pulse, has_room)
                async with waiting.heartbeats() as heartbeats:
                    async for heartbeat in heartbeats:
                        yield heartbeat
            yield started

            while not isinstance(event := await _next_event(channel), Done):
                if isinstance(event, Progressed):
                    _record_progress(record, event)
                    if not reports_progress:
                        continue
                elif job and isinstance(event, Output | Finished):
                    # Prefill is over, and the worker has let go of the pixels.
                    job.close()
                    job = None
                yield event
            self._workers.record_success(entry)
            yield _with_times(event, record)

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
        request = with_adapter(without_changing_lines(request), entry)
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
            with current_record().during(Stage.MEDIA):
                loaded = await self._media.load(job, sources, settings, audience)
            yield request.with_media(map(_as_parts, sources, loaded)), job


def _as_parts(source: Source, loaded: Loaded) -> list[Part]:
    """Return what stands for a source in the prompt."""
    if isinstance(loaded, ServeError):
        return [source_left_out(source, loaded.message)]
    if isinstance(loaded, list):
        return loaded
    return [loaded]


async def _next_event(channel: Channel) -> Event:
    """The worker's next event, or a heartbeat if none comes in time."""
    if channel.inbox.empty():
        try:
            async with asyncio.timeout(HEARTBEAT_SECONDS):
                event = await channel.receive()
        except TimeoutError:
            return Heartbeat()
    else:
        event = await channel.receive()
    assert isinstance(event, Event)
    return event


def _has_room(resident: Resident) -> bool:
    return resident.others_shrunk.is_set() and resident.has_cache_memory.is_set()


def _record_progress(record: RequestRecord, event: StageChanged | PromptProgress) -> None:
    if isinstance(event, StageChanged):
        record.enter(event.stage, event.at)
    else:
        record.processed_tokens[event.choice] = event.processed


def _with_times(done: Done, record: RequestRecord) -> Done:
    record.end(done.ended_at)
    seconds = record.seconds()
    return replace(
        done,
        queue_seconds=seconds.get(Stage.WAITING, 0.0),
        load_seconds=seconds.get(Stage.LOADING, 0.0),
        media_seconds=seconds.get(Stage.MEDIA, 0.0),
        prompt_seconds=seconds.get(Stage.PREFILL, 0.0),
        completion_seconds=seconds.get(Stage.DECODING, 0.0),
    )
