"""Turns all of a request's sources into media, or into one error that names a part."""

import asyncio
import contextlib
import copy
import functools
import io
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from mlxserve.media import document
from mlxserve.media.allowlist import Allowlist
from mlxserve.media.budget import BudgetPreempted, MediaBudget
from mlxserve.media.cache import fingerprint
from mlxserve.media.document import DocumentPlan
from mlxserve.media.item import Item, Loaded, fit, needed_bytes
from mlxserve.media.job import MediaJob
from mlxserve.media.narration import FindTranscriber, speech_in
from mlxserve.media.pdf.process import within_budget
from mlxserve.media.pixels import Bounds, Pixels
from mlxserve.media.pool import CancelToken, MediaPool
from mlxserve.media.sound import load_sound
from mlxserve.media.sources import Opener, SourceOpener
from mlxserve.media.timeline import Sampling
from mlxserve.media.video_plan import DecodedVideo, VideoPlan, sampling_for
from mlxserve.protocol.errors import ServeError, drop_tracebacks
from mlxserve.protocol.notices import notify
from mlxserve.protocol.parts import Clip, Picture, Source, VisionSpec
from mlxserve.settings.declared import Settings

if TYPE_CHECKING:
    from mlxserve.media.item import Plan

LOW_DETAIL_EDGE = 512
_CONCURRENT_SOURCES = 8

# A picture, a clip, or a document's pictures by page.
_Decoded = Pixels | DecodedVideo | dict[int, Pixels]


@dataclass(frozen=True)
class Audience:
    """The model that a request's media is for."""

    # None for a model that takes no pictures.
    vision_spec: VisionSpec | None = None
    context_length: int | None = None
    find_transcriber: FindTranscriber | None = None


_NO_MODEL = Audience()


class MediaLoader:
    """Fetches and decodes media for all requests, on thread pools and within one budget."""

    def __init__(self, settings: Settings, allowlist: Allowlist | None) -> None:
        self.budget = MediaBudget(settings.media_bytes)
        self._pool = MediaPool()
        # Each of these threads waits for a PDF reader's process, and holds up no picture.
        self._document_pool = MediaPool(threads=2)
        self._sources = SourceOpener(settings, self._pool, allowlist)

    def reconfigure(self, settings: Settings, allowlist: Allowlist) -> None:
        """Follow an edit of the settings, from the next request on."""
        self.budget.limit = settings.media_bytes
        self._sources.reconfigure(settings, allowlist)

    def job(self) -> MediaJob:
        """Start a request's job, which the caller must close."""
        return MediaJob(self.budget, self.budget.enter())

    async def close(self) -> None:
        await self._sources.close()
        self._pool.close()
        self._document_pool.close()

    async def load(
        self,
        job: MediaJob,
        sources: list[Source],
        settings: Settings,
        audience: Audience = _NO_MODEL,
    ) -> list[Loaded]:
        """Decode the sources into `job`, starting again whenever the budget preempts it."""
        while True:
            with contextlib.suppress(BudgetPreempted):
                return await self._load(job, list(map(Item, sources)), settings, audience)
            job.close()
            await asyncio.sleep(0)

    async def _load(
        self, job: MediaJob, items: list[Item], settings: Settings, audience: Audience
    ) -> list[Loaded]:
        await self._open(job, items)
        downloads = job.held
        # Headers come first, so a request that cannot fit, or has a bad part, decodes nothing.
        for item in items:
            if item.opener:
                with item.handling_errors():
                    await self._plan(job, item, settings, audience.vision_spec)
        fit(items, self.budget.limit - job.held, audience.context_length)
        await job.reserve(needed_bytes(items))

        before_audio = job.held
        for item in items:
            if item.opener:
                with item.handling_errors():
                    item.result = await self._decode(job, item, settings, audience)
        kept = sum(item.kept_bytes for item in items) + job.held - before_audio

        job.shrink_to(kept + downloads)
        for item in items:
            if audience.find_transcriber and _wants_speech(item, settings):
                assert isinstance(item.result, Clip)
                speech = await speech_in(item, job, self._pool, audience.find_transcriber, settings)
                item.result = replace(item.result, speech=speech)
        job.shrink_to(kept)
        return [item.result for item in items if item.result is not None]

    async def _open(self, job: MediaJob, items: list[Item]) -> None:
        """Open or download the sources concurrently. One that fails cancels the others."""
        # Not the job's token, which must outlive an attempt that has to start again.
        token, slots = CancelToken(), asyncio.Semaphore(_CONCURRENT_SOURCES)

        async def open_one(item: Item) -> None:
            try:
                async with slots:
                    with item.handling_errors():
                        item.opener = await self._sources.opener(item.source, job.reserve, token)
            except (ServeError, BudgetPreempted, asyncio.CancelledError) as error:
                # This task keeps its error, and a download's timeout refers to the task.
                drop_tracebacks(error)
                raise

        try:
            async with asyncio.TaskGroup() as group:
                for item in items:
                    group.create_task(open_one(item))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _plan(
        self, job: MediaJob, item: Item, settings: Settings, spec: VisionSpec | None
    ) -> None:
        """Read a source's header, or a document's text.

        The file is opened even if it is cached, so the allowlist always applies.
        """
        source, opener = item.source, item.opener
        assert opener
        item.fingerprint = await self._fingerprint(job, item)
        if source.kind == "audio":
            return
        bounds = _bounds(source, spec, settings) if spec else None
        sampling = sampling_for(source, spec or VisionSpec(), settings)
        limits = settings.pdf_max_pages, settings.media_max_size
        key = item.fingerprint, source.kind, bounds, sampling, limits
        plan = self.budget.cache.get(key)
        if plan is None:
            planning = functools.partial(
                _read_header, source, opener, bounds, sampling, settings, job.token
            )
            plan = await within_budget(job, self._pool_for(source), planning)
            if isinstance(plan, DocumentPlan):
                self.budget.keep(key, plan, plan.text_bytes)
            elif isinstance(plan, VideoPlan):
                self.budget.keep(key, plan, 0)
        # Fitting this request may take pictures from a document's pages.
        item.plan = copy.deepcopy(plan)

    async def _decode(
        self, job: MediaJob, item: Item, settings: Settings, audience: Audience
    ) -> Loaded:
        source, opener, plan = item.source, item.opener, item.plan
        assert opener
        if plan is None:
            sound = await load_sound(job, self._pool, source, opener, settings)
            if sound is None:
                raise ServeError("it has no sound")
            return sound
        decoded = await self._pixels(job, item, opener, plan)
        for notice in plan.notices(source.label):
            notify(notice, source.where)

        def picture(pixels: Pixels, low_detail: bool = source.low_detail) -> Picture:
            job.content[pixels.digest] = pixels.rgb
            return Picture(
                source.where, pixels.width, pixels.height, pixels.digest, low_detail, source.uuid
            )

        if isinstance(decoded, Pixels):
            return picture(decoded)
        if isinstance(decoded, dict):
            assert isinstance(plan, DocumentPlan)
            shown = {index: picture(pixels) for index, pixels in decoded.items()}
            return document.lay_out(source.name, plan.pages, shown)
        assert isinstance(plan, VideoPlan)
        for notice in decoded.notices(source.label):
            notify(notice, source.where)
        return Clip(
            source.where,
            # Low detail keeps a model that cuts pictures into tiles from doing so to every frame.
            frames=[picture(frame, low_detail=True) for frame in decoded.frames.values()],
            times=list(decoded.frames),
            duration=plan.duration,
            native=_goes_as_video(decoded, audience.vision_spec, settings),
            uuid=source.uuid,
            scene_times=decoded.scene_times,
            num_scenes=decoded.num_scenes,
        )

    async def _pixels(self, job: MediaJob, item: Item, opener: Opener, plan: "Plan") -> _Decoded:
        """Decode by a plan, unless that is cached. Pictures are quick, and are not kept."""
        key: Hashable = item.fingerprint, plan
        if isinstance(plan, DocumentPlan):
            key = item.fingerprint, tuple(page.picture for page in plan.pages)
        decoded: _Decoded | None = self.budget.cache.get(key)
        if decoded is not None:
            return decoded
        decoding = functools.partial(_decode_pixels, opener, plan, job.token)
        pool = self._pool_for(item.source)
        decoded = await within_budget(job, pool, decoding, plan.working_bytes)
        if not isinstance(decoded, Pixels):
            pictures = decoded if isinstance(decoded, dict) else decoded.frames
            self.budget.keep(key, decoded, sum(len(pixels.rgb) for pixels in pictures.values()))
        return decoded

    async def _fingerprint(self, job: MediaJob, item: Item) -> Hashable:
        def read() -> Hashable:
            assert item.opener
            with item.opener() as file:
                if not file.seek(0, io.SEEK_END):
                    raise ServeError("it is empty")
                # Sound that is sent by itself is not cached.
                return None if item.source.kind == "audio" else fingerprint(file, job.token)

        return await self._pool.run(job.token, read)

    def _pool_for(self, source: Source) -> MediaPool:
        return self._document_pool if source.kind == "document" else self._pool


def _bounds(source: Source, spec: VisionSpec, settings: Settings) -> Bounds:
    pixels = min(settings.image_max_pixels, spec.max_pixels or settings.image_max_pixels)
    edge = spec.max_edge
    if source.low_detail:
        edge = min(edge or LOW_DETAIL_EDGE, LOW_DETAIL_EDGE)
    return Bounds(pixels, edge)


def _goes_as_video(decoded: DecodedVideo, spec: VisionSpec | None, settings: Settings) -> bool:
    """Whether a clip goes in the model's own video format, rather than as pictures."""
    if spec is None or not spec.native_video or settings.video_mode != "auto":
        return False
    # A format without timestamps would pass uneven frames off as even ones.
    return not (spec.untimed_video and decoded.scene_times)


def _wants_speech(item: Item, settings: Settings) -> bool:
    if not isinstance(item.plan, VideoPlan) or not item.plan.has_sound:
        return False
    if item.source.sound is None:
        return settings.video_sound == "auto"
    return item.source.sound


# These two run on the pool, where the decoders are first imported: they would slow every launch.


def _read_header(
    source: Source,
    opener: Opener,
    bounds: Bounds | None,
    sampling: Sampling,
    settings: Settings,
    token: CancelToken,
    allowance: int,
) -> "Plan":
    with opener() as file:
        if source.kind == "document":
            return document.plan(file, bounds, settings, allowance, token)
        from mlxserve.media import image, video

        assert bounds
        if source.kind == "image" and (image_plan := image.plan(file, bounds)):
            return image_plan
        return video.plan(file, sampling, bounds, token)


def _decode_pixels(opener: Opener, plan: "Plan", token: CancelToken, allowance: int) -> _Decoded:
    with opener() as file:
        if isinstance(plan, DocumentPlan):
            return document.decode(file, plan, allowance, token)
        from mlxserve.media import image, video

        if isinstance(plan, VideoPlan):
            return video.decode(file, plan, token)
        return image.decode(file, plan, token)
