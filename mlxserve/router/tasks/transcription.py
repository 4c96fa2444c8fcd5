"""Runs transcription on a speech model's worker: of live audio, or of a file."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

from mlxserve.hub.catalog.entry import Entry
from mlxserve.media.loader import MediaLoader
from mlxserve.protocol import wire
from mlxserve.protocol.capabilities import TaskName
from mlxserve.protocol.notices import add_notice, notify
from mlxserve.protocol.parts import Sound, Source
from mlxserve.protocol.stages import Stage
from mlxserve.protocol.transcription import (
    RATE,
    SAMPLE_BYTES,
    Completed,
    Progress,
    SpeechEvent,
    TranscriptionOptions,
)
from mlxserve.router.process.retry import retried_stream
from mlxserve.router.record import Amount, current_record
from mlxserve.router.tasks.gate import require
from mlxserve.router.tasks.listener import Listener
from mlxserve.router.tasks.workers import WorkerClient
from mlxserve.settings.sources import Config

# Less sound without speech than this is a cough or a door.
_NOTABLE_SECONDS = 3


class SpeechClient:
    """The front's side of the transcription task."""

    def __init__(
        self,
        config: Config,
        workers: WorkerClient,
        media: MediaLoader,
    ) -> None:
        self._config = config
        self._workers = workers
        self._media = media

    async def check(self, entry: Entry, options: TranscriptionOptions) -> None:
        """Raise unless this is a speech model that accepts these options. No weights are loaded."""
        require(entry, "speech")
        accepted = await self._workers.ask(entry, wire.CheckTranscription(options), wire.Accepted)
        for notice in accepted.notices:
            add_notice(notice)

    @contextlib.asynccontextmanager
    async def listen(
        self, entry: Entry, options: TranscriptionOptions, task: TaskName = "speech"
    ) -> AsyncIterator[Listener]:
        """Open an audio stream to a model, which stays in memory until the block ends."""
        require(entry, task)
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(self._workers.expect_load(entry))
            resident, channel = await stack.enter_async_context(self._workers.connect(entry))
            await channel.ask(wire.CheckTranscription(options), wire.Accepted)
            await self._workers.ensure_loaded(resident)
            current_record().enter(Stage.DECODING)
            listener = Listener(channel, options, self._config.settings().audio_backlog)
            # A live stream has no end of its own, and would hold up an unload for ever.
            unloading = asyncio.create_task(resident.draining.wait())
            if options.live:
                unloading.add_done_callback(lambda _: listener.leave())
            try:
                yield listener
                if not resident.worker.crash:
                    self._workers.record_success(entry)
            finally:
                unloading.cancel()

    def transcribe(
        self, entry: Entry, source: Source, options: TranscriptionOptions
    ) -> AsyncGenerator[Sound | SpeechEvent, None]:
        """Transcribe a file. Yields the decoded `Sound` once the model has loaded, then events."""
        current_record().serve(entry.id)
        return retried_stream(lambda: self._transcribe(entry, source, options))

    async def hear(
        self,
        entry: Entry,
        options: TranscriptionOptions,
        sound: Sound,
        pieces: list[bytes | memoryview],
    ) -> AsyncGenerator[Sound | SpeechEvent, None]:
        """Transcribe these pieces of a decoded sound as one item, with `transcribe`'s events."""
        record = current_record()
        seconds = round(sum(map(len, pieces)) / SAMPLE_BYTES / RATE, 1)
        record.amount = Amount(0, seconds, "seconds")
        async with (
            self.listen(entry, options) as listener,
            contextlib.aclosing(listener.transcribe(*pieces)) as events,
        ):
            yield sound
            async for event in events:
                if isinstance(event, Progress):
                    record.amount = Amount(round(event.samples / RATE, 1), seconds, "seconds")
                if isinstance(event, Completed) and event.skipped_seconds >= _NOTABLE_SECONDS:
                    skipped = f"left out {event.skipped_seconds:.0f} s of sound"
                    cause = "no speech was detected in it, as in music and some singing"
                    notify(f"{skipped}: {cause}", sound.where)
                yield event

    async def _transcribe(
        self, entry: Entry, source: Source, options: TranscriptionOptions
    ) -> AsyncGenerator[Sound | SpeechEvent, None]:
        current_record().restart()
        with self._workers.expect_load(entry), contextlib.closing(self._media.job()) as job:
            await self.check(entry, options)
            with current_record().during(Stage.MEDIA):
                (sound,) = await self._media.load(job, [source], self._config.settings())
            assert isinstance(sound, Sound)
            events = self.hear(entry, options, sound, [job.content[sound.digest]])
            async with contextlib.aclosing(events):
                async for event in events:
                    yield event
