"""Turns all of a request's sources into media, or into one error that names a part."""

import asyncio
import contextlib
import functools
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from mlxserve.media import document
from mlxserve.media.allowlist import Allowlist
from mlxserve.media.budget import BudgetPreempted, MediaBudget
from mlxserve.media.document import DocumentPlan
from mlxserve.media.job import MediaJob
from mlxserve.media.pdf.process import within_budget
from mlxserve.media.pixels import Bounds, Pixels
from mlxserve.media.pool import CancelToken, MediaPool
from mlxserve.media.sound import NoDecoder, load_sound
from mlxserve.media.sources import Opener, SourceOpener
from mlxserve.protocol.errors import (
    ServeError,
    Wording,
    drop_tracebacks,
    plain_cause,
)
from mlxserve.protocol.notices import notify
from mlxserve.protocol.parts import Clip, Media, Part, Picture, Source, VisionSpec
from mlxserve.settings.declared import Settings

# The decoders are imported on the pool, when first needed: they would slow every launch.
if TYPE_CHECKING:
    from mlxserve.media.image import ImagePlan
    from mlxserve.media.video import VideoPlan

    Plan = DocumentPlan | ImagePlan | VideoPlan

LOW_DETAIL_EDGE = 512
# A kept pixel is three bytes here and in the worker, and three floats once it is processed.
_KEPT_BYTES = 15
_CONCURRENT_SOURCES = 8
# Documents' figures may fill the context this far. The rest is for the conversation.
_DOCUMENTS_SHARE = 0.75

# What a source becomes. A document is several parts, and an optional source may be its error.
Loaded = Media | list[Part] | ServeError


@dataclass
class _Item:
    """One source on its way through the stages. One that has a result skips the rest of them."""

    source: Source
    opener: Opener | None = None
    plan: "Plan | None" = None
    result: Loaded | None = None

    @property
    def kept_bytes(self) -> int:
        text_bytes: int = getattr(self.plan, "text_bytes", 0)
        return self.plan.kept_pixels * _KEPT_BYTES + text_bytes if self.plan else 0

    def leave_out(self, cause: ServeError) -> None:
        self.opener, self.plan, self.result = None, None, cause

    @contextlib.contextmanager
    def handling_errors(self) -> Iterator[None]:
        """Raise any failure as a `ServeError` that names the part, or leave an optional one out."""
        try:
            yield
        except BudgetPreempted:
            raise
        except Exception as error:
            # Decoders raise all kinds of things at a damaged file.
            if isinstance(error, ServeError):
                cause = error
            else:
                cause = ServeError(f"it is truncated or damaged ({plain_cause(error)})")
            if not self.source.optional:
                wording = Wording(self.source.subject, f": {cause}")
                raise ServeError(wording, cause.fault, self.source.where) from None
            self.leave_out(cause)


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
        vision_spec: VisionSpec | None = None,
        context_length: int | None = None,
    ) -> list[Loaded]:
        """Decode the sources into `job`, starting again whenever the budget preempts it.

        `vision_spec` is None for a model that takes no pictures.
        """
        while True:
            with contextlib.suppress(BudgetPreempted):
                items = list(map(_Item, sources))
                return await self._load(job, items, vision_spec, context_length, settings)
            job.close()
            await asyncio.sleep(0)

    async def _load(
        self,
        job: MediaJob,
        items: list[_Item],
        vision_spec: VisionSpec | None,
        context_length: int | None,
        settings: Settings,
    ) -> list[Loaded]:
        await self._open(job, items)
        # Headers come first, so a request that cannot fit, or has a bad part, decodes nothing.
        for item in items:
            if item.opener:
                with item.handling_errors():
                    arguments = item.source, item.opener, vision_spec, settings, job.token
                    planning = functools.partial(_plan, *arguments)
                    item.plan = await within_budget(job, self._pool_for(item.source), planning)
        _drop_figures(items, self.budget.limit - job.held, context_length)
        _shed(items, self.budget.limit - job.held)
        await job.reserve(_needed_bytes(items))
        kept, before_audio = sum(item.kept_bytes for item in items), job.held

        native = bool(vision_spec and vision_spec.native_video) and settings.video_mode == "auto"
        for item in items:
            if item.opener:
                with item.handling_errors():
                    item.result = await self._decode(job, item, item.opener, native, settings)
        job.shrink_to(kept + job.held - before_audio)
        return [item.result for item in items if item.result is not None]

    async def _open(self, job: MediaJob, items: list[_Item]) -> None:
        """Open or download the sources concurrently. One that fails cancels the others."""
        # Not the job's token, which must outlive an attempt that has to start again.
        token, slots = CancelToken(), asyncio.Semaphore(_CONCURRENT_SOURCES)

        async def open_one(item: _Item) -> None:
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

    async def _decode(
        self, job: MediaJob, item: _Item, opener: Opener, native: bool, settings: Settings
    ) -> Loaded:
        source = item.source
        if item.plan is None:
            if (sound := await load_sound(job, self._pool, source, opener, settings)) is None:
                raise ServeError("it has no sound")
            return sound
        decoding = functools.partial(_decode, source, opener, item.plan, native, job)
        part = await within_budget(job, self._pool_for(source), decoding, item.plan.working_bytes)
        for notice in item.plan.notices(source.label):
            notify(notice, source.where)
        if not isinstance(part, Clip) or not getattr(item.plan, "has_sound", False):
            return part
        cause = "the model gets only its frames, unless --video-transcriber is set"
        if settings.video_transcriber:
            try:
                sound = await load_sound(job, self._pool, source, opener, settings)
                return replace(part, sound=sound)
            except NoDecoder as error:
                cause = error.message
        notify(f"left out the sound of {source.label}: {cause}", source.where)
        return part

    def _pool_for(self, source: Source) -> MediaPool:
        return self._document_pool if source.kind == "document" else self._pool


def _needed_bytes(items: list[_Item]) -> int:
    """The memory that decoding takes: all that is kept, and one decoder at a time."""
    working = (item.plan.working_bytes for item in items if item.plan)
    return sum(item.kept_bytes for item in items) + max(working, default=0)


def _shed(items: list[_Item], room: int) -> None:
    """Leave out optional sources, the largest first, while the request could never fit."""
    optional = [item for item in items if item.source.optional and item.plan]
    for item in sorted(optional, key=lambda item: -_needed_bytes([item])):
        if _needed_bytes(items) <= room:
            return
        item.leave_out(ServeError("it does not fit in --media-memory"))


def _drop_figures(items: list[_Item], room: int, context_length: int | None) -> None:
    """Show pages as their text alone, those with the least to see first, until the rest fit."""
    plans = [item.plan for item in items if isinstance(item.plan, DocumentPlan)]
    pages = [page for plan in plans for page in reversed(plan.pages) if page.text and page.picture]
    max_tokens = _DOCUMENTS_SHARE * (context_length or math.inf)
    for page in sorted(pages, key=lambda page: page.figure_area):
        if sum(plan.estimated_tokens for plan in plans) > max_tokens:
            page.drop_picture("the context has no room for them")
        elif _needed_bytes(items) > room:
            page.drop_picture("they do not fit in --media-memory")
        else:
            return


def _plan(
    source: Source,
    opener: Opener,
    vision_spec: VisionSpec | None,
    settings: Settings,
    token: CancelToken,
    allowance: int,
) -> "Plan | None":
    """Plan a source's decoding. Audio has no plan: its length is known only once it is decoded."""
    spec = vision_spec or VisionSpec()
    pixels = min(settings.image_max_pixels, spec.max_pixels or settings.image_max_pixels)
    edges = filter(None, [spec.max_edge, source.low_detail and LOW_DETAIL_EDGE])
    bounds = Bounds(pixels, min(edges, default=None))
    with opener() as file:
        if not file.seek(0, io.SEEK_END):
            raise ServeError("it is empty")
        if source.kind == "audio":
            return None
        if source.kind == "document":
            return document.plan(file, bounds if vision_spec else None, settings, allowance, token)
        from mlxserve.media import image, video

        if source.kind == "image" and (image_plan := image.plan(file, bounds)):
            return image_plan
        fps, max_frames = source.fps or settings.fps, source.max_frames or settings.video_max_frames
        return video.plan(file, source, fps, max_frames, bounds, token)


def _decode(
    source: Source, opener: Opener, plan: Any, native: bool, job: MediaJob, allowance: int
) -> Picture | Clip | list[Part]:
    """Decode an image, a video or a document by its plan, and put the pixels in the job."""

    def picture(pixels: Pixels, low_detail: bool = source.low_detail) -> Picture:
        job.content[pixels.digest] = pixels.rgb
        return Picture(
            source.where, pixels.width, pixels.height, pixels.digest, low_detail, source.uuid
        )

    with opener() as file:
        if isinstance(plan, DocumentPlan):
            rendered = document.decode(file, plan, allowance, job.token)
            shown = {index: picture(pixels) for index, pixels in rendered.items()}
            return document.lay_out(source.name, plan.pages, shown)
        from mlxserve.media import image, video

        if isinstance(plan, image.ImagePlan):
            return picture(image.decode(file, plan, job.token))
        frames = video.decode(file, plan, job.token)
    # Low detail keeps a model that cuts pictures into tiles from doing so to every frame.
    pictures = [picture(frame, low_detail=True) for frame in frames.values()]
    return Clip(source.where, pictures, list(frames), plan.duration, native, source.uuid)
