"""The front's one way to a model. Every dialect and command comes through here."""

import asyncio
import contextlib
import fnmatch
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from dataclasses import dataclass
from typing import TypeVar

from cachetools import LRUCache
from msgspec.structs import replace

from mlxserve.core import wire
from mlxserve.core.capabilities import TaskName
from mlxserve.core.config import Config
from mlxserve.core.encoding import EncodeRequest, EncodeResult
from mlxserve.core.errors import ServeError
from mlxserve.core.events import Done, Event, Finished, Heartbeat, Output
from mlxserve.core.parts import Clip, Media, Sound, Source, digests
from mlxserve.core.request import Request
from mlxserve.core.speech import Segment, SpeechEvent, TranscriptDelta, TranscriptionOptions
from mlxserve.hub.catalog import Catalog, default_folders, scan
from mlxserve.hub.entry import Entry, with_adapters
from mlxserve.media.job import Job
from mlxserve.media.loader import Loader
from mlxserve.router.gate import admit_media, check_encoding, check_limits, require
from mlxserve.router.handle import Channel
from mlxserve.router.listener import Listener
from mlxserve.router.metrics import Metrics, note
from mlxserve.router.residency import Residency
from mlxserve.router.resident import Resident, State, result_of
from mlxserve.router.retry import retried, retried_stream

T = TypeVar("T")

HEARTBEAT_SECONDS = 5.0
# A stream's first event commits it to a 200. A wait for room stays silent for this long, so that
# with the default --queue-timeout it can still end in a real 503.
SILENT_QUEUE_SECONDS = 65.0
_REMEMBERED_TRANSCRIPTS = 64


@dataclass(frozen=True)
class Status:
    entry: Entry
    state: State
    failure: str | None
    pid: int | None = None
    opened: wire.Opened | None = None
    loaded: wire.Loaded | None = None
    stats: wire.Stats | None = None
    expires_in: float | None = None


class Router:
    """With `only`, the catalog is that one model and its adapters, and any name is answered."""

    def __init__(
        self,
        config: Config,
        media: Loader,
        only: Entry | None = None,
        transcriber: Entry | None = None,
    ) -> None:
        self.config = config
        self.settings = config.settings()
        self.media = media
        own = with_adapters([only] if only else [], config)
        # Whoever types --adapter beside -m means that to answer, unless the base is asked for.
        self.only = only = own[1] if own[1:] and config.given.get("adapter") else only
        self.transcriber = transcriber
        self._transcripts: LRUCache[bytes, list[Segment]] = LRUCache(_REMEMBERED_TRANSCRIPTS)
        self._catalog = Catalog(own)
        self.metrics = Metrics()
        self._residency = Residency(
            config,
            self._announce,
            lambda entry: self.metrics.restarts.labels(entry.id).inc(),
            lambda: media.budget.reserved,
            pinned=only,
        )
        self.residents = self._residency.residents
        media.budget.on_change = self._residency.share_memory
        self._watchers: set[asyncio.Queue[Status | None]] = set()
        self.keep_spare = self._residency.keep_spare

    @property
    def queued(self) -> int:
        return len(self._residency.queue)

    @property
    def memory_limit(self) -> int:
        return self._residency.memory_limit

    async def rescan(self) -> Catalog:
        if not self.only:
            found = await asyncio.to_thread(self._scan)
            # A model whose folder has gone stays listed while it is in memory, to be unloaded.
            keys = {entry.key for entry in found.entries}
            held = [each.entry for each in self.residents if each.state is not State.UNLOADED]
            gone = {entry.id: entry for entry in held if entry.key not in keys}
            entries = [entry for entry in found.entries if entry.id not in gone]
            self._catalog = Catalog([*entries, *gone.values()], found.warnings)
        return self._catalog

    def _scan(self) -> Catalog:
        found = scan(self.settings.models_dir or default_folders())
        return Catalog(with_adapters(found.entries, self.config), found.warnings)

    async def find(self, name: str | None, exact: bool = False) -> Entry:
        """With `exact`, not even the only model answers to a name that is not its own."""
        known = self._named(name) if name else None
        if self.only and not known and not (name and exact):
            return self.only
        if known and self.status(known).state is not State.UNLOADED:
            return known
        catalog = await self.rescan()
        if not name:
            if len(catalog.entries) == 1:
                return catalog.entries[0]
            raise ServeError("`model` is required: GET /v1/models lists the names", field="model")
        if entry := self._named(name):
            return entry
        raise catalog.not_found(self._aliased(name))

    def _named(self, name: str) -> Entry | None:
        # Ollama's clients give every name a tag.
        forms = (name, name.removesuffix(":latest"))
        found = map(self._catalog.find, (*forms, *map(self._aliased, forms)))
        return next(filter(None, found), None)

    def _aliased(self, name: str) -> str:
        for pattern, model in self.settings.alias:
            if fnmatch.fnmatchcase(name.casefold(), pattern.casefold()):
                return model
        return name

    async def find_for(self, task: TaskName, name: str | None) -> Entry:
        """With no name, the only model for this task. With -m, any name is that model's."""
        if not name and not self.only:
            able = [entry for entry in (await self.rescan()).entries if entry.task == task]
            if len(able) == 1:
                return able[0]
        return await self.find(name)

    def generate(self, entry: Entry, request: Request) -> AsyncGenerator[Event, None]:
        """Closing the generator, at any point, cancels the request."""
        check_limits(request, self.settings)
        note(entry.id)
        events = retried_stream(lambda: self._generate(entry, request))
        return self.metrics.counted(entry.id, events)

    async def _generate(self, entry: Entry, request: Request) -> AsyncGenerator[Event, None]:
        async with self._prepared(entry, request) as (resident, channel, job, _):
            if resident.state is not State.LOADED:
                async with contextlib.aclosing(self._wait_until_loaded(resident)) as heartbeats:
                    async for heartbeat in heartbeats:
                        yield heartbeat
            channel.send(wire.Start())
            event: wire.Answer | None = None
            while not isinstance(event, Done):
                try:
                    async with asyncio.timeout(HEARTBEAT_SECONDS):
                        event = await channel.receive()
                except TimeoutError:
                    event = Heartbeat()
                assert isinstance(event, Event)
                if job and isinstance(event, Output | Finished):
                    # Prefill is over, and the worker has let go of the pixels.
                    job.close()
                    job = None
                if isinstance(event, Done):
                    self._residency.crashes.forgive(entry.key)
                yield event

    @contextlib.asynccontextmanager
    async def listen(self, entry: Entry, options: TranscriptionOptions) -> AsyncIterator[Listener]:
        """A conversation with a speech model, which is held in memory until the block ends."""
        with self._residency.lease(entry) as resident, resident.worker.channel() as channel:
            await self.check(entry, options)
            await self._load(resident)
            listener = Listener(channel, options, self.settings.audio_backlog)
            # A socket has no end of its own, and would hold up an unload for ever.
            unloading = asyncio.create_task(resident.draining.wait())
            if options.live:
                unloading.add_done_callback(lambda _: listener.leave())
            try:
                yield listener
                if not resident.worker.crash:
                    self._residency.crashes.forgive(entry.key)
            finally:
                unloading.cancel()

    async def check(self, entry: Entry, options: TranscriptionOptions) -> None:
        require(entry, "speech")
        await self.ask(entry, wire.CheckTranscription(options), wire.Accepted)

    def transcribe(
        self, entry: Entry, source: Source, options: TranscriptionOptions
    ) -> AsyncGenerator[Sound | SpeechEvent, None]:
        """First the sound, once it is decoded and the model has loaded, and then its events."""
        note(entry.id)
        return retried_stream(lambda: self._transcribe(entry, source, options))

    async def _transcribe(
        self, entry: Entry, source: Source, options: TranscriptionOptions
    ) -> AsyncGenerator[Sound | SpeechEvent, None]:
        await self.check(entry, options)
        with contextlib.closing(self.media.job()) as job:
            (sound,) = await self.media.load(job, [source], self.settings)
            assert isinstance(sound, Sound)
            async with (
                self.listen(entry, options) as listener,
                contextlib.aclosing(listener.transcribe(job.content[sound.digest])) as events,
            ):
                yield sound
                async for event in events:
                    yield event

    async def encode(self, entry: Entry, request: EncodeRequest) -> EncodeResult:
        async def encode() -> EncodeResult:
            with self._residency.lease(entry) as resident, resident.worker.channel() as channel:
                await asyncio.shield(resident.opened)
                await channel.ask(wire.Prepare(request), wire.Prepared)
                await self._load(resident)
                return await channel.ask(wire.Start(), EncodeResult)

        check_encoding(entry, request, self.settings)
        note(entry.id)
        encoded = await retried(encode)
        self._residency.crashes.forgive(entry.key)
        self.metrics.encoded(entry.id, encoded.tokens)
        return encoded

    async def count(self, entry: Entry, request: Request) -> int:
        async def count() -> int:
            async with self._prepared(entry, request) as (*_, prepared):
                return prepared.prompt_tokens

        check_limits(request, self.settings)
        return await retried(count)

    async def render(self, entry: Entry, request: Request) -> str:
        check_limits(request, self.settings)
        async with self._decoded(entry, request) as (decoded, _):
            return (await self.ask(entry, wire.Render(decoded), wire.TextResult)).text

    async def ask(self, entry: Entry, command: wire.Command, expected: type[T]) -> T:
        """Put a question to a model's tokenizer. Its weights are not loaded for it."""

        async def ask() -> T:
            with self._residency.lease(entry) as resident:
                await asyncio.shield(resident.opened)
                return await resident.worker.ask(command, expected)

        return await retried(ask)

    async def describe(self, entry: Entry) -> wire.Opened:
        with self._residency.lease(entry) as resident:
            return await asyncio.shield(resident.opened)

    async def load(self, entry: Entry) -> None:
        with self._residency.lease(entry) as resident:
            await asyncio.shield(resident.opened)
            await self._load(resident)

    async def unload(self, entry: Entry) -> None:
        await self._residency.unload(entry)

    def keep_for(self, entry: Entry, seconds: float | None) -> None:
        """Its idle timeout until it next unloads: None for never, 0 for as soon as it is idle."""
        for resident in self._residency.of(entry):
            resident.idle_timeout = seconds

    def status(self, entry: Entry) -> Status:
        failure = self._residency.failure(entry)
        for each in self._residency.of(entry):
            if each.state is not State.UNLOADED:
                details = result_of(each.opened), result_of(each.loaded), each.worker.stats
                return Status(
                    entry, each.state, failure, each.worker.pid, *details, each.expires_in
                )
        return Status(entry, State.UNLOADED, failure)

    @contextlib.contextmanager
    def watch(self) -> Iterator[asyncio.Queue[Status | None]]:
        """Each change of a model's state, and then None when the router closes."""
        changes: asyncio.Queue[Status | None] = asyncio.Queue()
        self._watchers.add(changes)
        try:
            yield changes
        finally:
            self._watchers.remove(changes)

    async def close(self) -> None:
        await self._residency.close()
        await self.media.close()
        for changes in self._watchers:
            changes.put_nowait(None)

    @contextlib.asynccontextmanager
    async def _prepared(
        self, entry: Entry, request: Request
    ) -> AsyncIterator[tuple[Resident, Channel, Job | None, wire.Prepared]]:
        """All that comes before any weights: a bad request gets its status, and evicts nothing."""
        async with self._decoded(entry, request) as (decoded, job):
            with self._residency.lease(entry) as resident, resident.worker.channel() as channel:
                await asyncio.shield(resident.opened)
                wanted = {digest for each in decoded.media for digest in digests(each)}
                while job and job.content:
                    digest, content = job.content.popitem()
                    if digest in wanted:
                        await channel.ask(wire.Attach(digest, bytes(content)), wire.Accepted)
                prepared = await channel.ask(wire.Prepare(decoded), wire.Prepared)
                yield resident, channel, job, prepared

    @contextlib.asynccontextmanager
    async def _decoded(
        self, entry: Entry, request: Request
    ) -> AsyncIterator[tuple[Request, Job | None]]:
        """It holds no lease, for a request that has memory may be waiting for this model's room."""
        require(entry, "chat")
        request = admit_media(entry, request, entry.unsupported_inputs)
        if not request.parts(Source):
            yield request, None
            return
        opened = await self.describe(entry)
        request = admit_media(entry, request, opened.unsupported_inputs)
        sources = request.parts(Source)
        with contextlib.closing(self.media.job()) as job:
            settings = entry.settings(self.config)
            parts = await self.media.load(job, sources, settings, opened.vision_spec)
            yield request.with_media([await self._with_speech(each, job) for each in parts]), job

    async def _with_speech(self, part: Media, job: Job) -> Media:
        """Every turn sends a clip again, so what is said in it is remembered."""
        if not isinstance(part, Clip) or part.sound is None or self.transcriber is None:
            return part
        sound = part.sound
        if (said := self._transcripts.get(sound.digest)) is None:
            async with self.listen(self.transcriber, TranscriptionOptions()) as listener:
                events = [each async for each in listener.transcribe(job.content[sound.digest])]
            said = [
                one for each in events if isinstance(each, TranscriptDelta) for one in each.segments
            ]
            self._transcripts[sound.digest] = said
        shift = sound.begins
        speech = [Segment(each.start + shift, each.end + shift, each.text) for each in said]
        return replace(part, sound=None, speech=speech)

    async def _load(self, resident: Resident) -> None:
        if resident.state is not State.LOADED:
            await self._residency.wait_for_room(resident)
        await asyncio.shield(resident.loaded)

    async def _wait_until_loaded(self, resident: Resident) -> AsyncGenerator[Heartbeat, None]:
        silent_until = time.monotonic() + SILENT_QUEUE_SECONDS
        loading = asyncio.create_task(self._load(resident))
        try:
            while not (await asyncio.wait([loading], timeout=HEARTBEAT_SECONDS))[0]:
                if resident.granted.is_set() or time.monotonic() > silent_until:
                    yield Heartbeat()
            loading.result()
        finally:
            # If it failed while the caller was away, nobody is left to tell.
            result_of(loading)
            loading.cancel()

    def _announce(self, entry: Entry) -> None:
        for changes in self._watchers:
            changes.put_nowait(self.status(entry))
