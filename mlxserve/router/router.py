"""Assembles the parts of the front through which every dialect and command reaches a model."""

import asyncio

from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.sections import resolve_sections_beside
from mlxserve.media.loader import MediaLoader
from mlxserve.router.background import BackgroundLoops, LimitedThreads
from mlxserve.router.metrics import Metrics
from mlxserve.router.record import RequestRecord, unrecorded
from mlxserve.router.registry import ModelRegistry
from mlxserve.router.reloads import Reloader
from mlxserve.router.residency.residency import Residency
from mlxserve.router.residency.status import StatusMonitor
from mlxserve.router.tasks.embedding import EmbeddingClient
from mlxserve.router.tasks.generation import GenerationClient
from mlxserve.router.tasks.narration import Narrator
from mlxserve.router.tasks.speakers import SpeakerClient
from mlxserve.router.tasks.synthesis import SynthesisClient
from mlxserve.router.tasks.transcription import SpeechClient
from mlxserve.router.tasks.workers import WorkerClient
from mlxserve.settings.declared import Settings
from mlxserve.settings.sources import Config

_POLL_SECONDS = 1.0
# A search makes up to a hundred requests, which count against the Hub's limit for pulls too.
_MAX_SEARCHES = 2


class Router:
    """Owns the registry of models, their workers, and a client for each task.

    With `only`, it serves that one model under any name, and its adapters and presets.
    """

    def __init__(
        self,
        config: Config,
        media: MediaLoader,
        only: Entry | None = None,
        transcriber: Entry | None = None,
    ) -> None:
        self.config = config
        self.media = media
        self.metrics = Metrics()
        # Of the requests that have not ended, by id, oldest first.
        self.records: dict[str, RequestRecord] = {}
        self.loops = BackgroundLoops()
        self.search_threads = LimitedThreads(_MAX_SEARCHES)
        if only:
            resolve_sections_beside(only.base, config)
        self.residency: Residency = Residency(
            config,
            self.loops,
            on_change=lambda entry: self.status.publish(entry),
            on_crash=lambda entry: self.metrics.restarts.labels(entry.id).inc(),
            media_bytes=lambda: media.budget.reserved + media.budget.cache.size,
            is_only=self.is_only,
        )
        media.budget.on_change = self.residency.share_memory
        self.status = StatusMonitor(self.residency)
        self.reloader = Reloader(self.residency, self._load)
        self.registry: ModelRegistry = ModelRegistry(config, self.residency, self.reloader, only)
        self.workers = WorkerClient(self.residency)
        self.speech = SpeechClient(config, self.workers, media)
        narrator = Narrator(config, self.speech, transcriber)
        self.speakers = SpeakerClient(config, media, self.speech, self.registry)
        self.generation = GenerationClient(config, self.workers, media, narrator, self.metrics)
        self.embedding = EmbeddingClient(config, self.workers, self.metrics)
        self.synthesis = SynthesisClient(self.workers)

    @property
    def settings(self) -> Settings:
        """The server's settings as they are now."""
        return self.config.settings()

    @property
    def only(self) -> Entry | None:
        """The one model of -m, as it was last seen on disk."""
        return self.registry.only

    def is_only(self, entry: Entry) -> bool:
        """Whether a model has the worker of the one of -m."""
        return self.only is not None and entry.served_by.id == self.only.served_by.id

    def follow_files(self) -> None:
        """From now on, reload a model whose files change."""
        self.registry.follows_files = True
        self.loops.start("watching the models' files", self._poll_files)

    async def close(self) -> None:
        """Stop every worker, the background loops and the media pool, and end the status feeds."""
        await self.residency.close()
        await self.loops.close()
        await self.media.close()
        self.status.close()

    async def _poll_files(self) -> None:
        await asyncio.sleep(_POLL_SECONDS)
        await self.reloader.poll()
        # /health fails until its files are seen to be repaired, and meanwhile no request may come.
        if self.only and self.status.of(self.only).failure:
            await self.registry.rescan()

    async def _load(self, name: str) -> None:
        with unrecorded():
            await self.workers.load(await self.registry.find(name))
