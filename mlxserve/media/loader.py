"""Turns all of a request's sources into media, or into one error that names a part."""

import asyncio
import contextlib
import functools
import io
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from mlxserve.core.errors import Fault, ServeError, describe
from mlxserve.core.parts import Clip, Media, Picture, Source, VisionSpec
from mlxserve.core.settings import Settings
from mlxserve.media.allowlist import Allowlist
from mlxserve.media.budget import BudgetPreempted, MediaBudget
from mlxserve.media.job import MediaJob
from mlxserve.media.pixels import Bounds, Pixels
from mlxserve.media.pool import CancelToken, MediaPool
from mlxserve.media.sound import load_sound
from mlxserve.media.sources import Opener, SourceOpener

# The decoders are imported on the pool, when first needed: they would slow every launch.
if TYPE_CHECKING:
    from mlxserve.media.image import ImagePlan
    from mlxserve.media.video import VideoPlan

LOW_DETAIL_EDGE = 512
# A kept pixel is three bytes here and in the worker, and three floats once it is processed.
_KEPT_BYTES = 15
_CONCURRENT_SOURCES = 8


class MediaLoader:
    """Fetches and decodes media for all requests, on one thread pool and within one budget."""

    def __init__(self, settings: Settings, allowlist: Allowlist | None) -> None:
        self.budget = MediaBudget(settings.media_bytes)
        self._pool = MediaPool()
        self._sources = SourceOpener(settings, self._pool, allowlist)

    def job(self) -> MediaJob:
        """Start a request's job, which the caller must close."""
        return MediaJob(self.budget, self.budget.enter())

    async def close(self) -> None:
        await self._sources.close()
        self._pool.close()

    async def load(
        self,
        job: MediaJob,
        sources: list[Source],
        settings: Settings,
        vision_spec: VisionSpec | None = None,
    ) -> list[Media]:
        """Decode the sources into `job`, starting again whenever the budget preempts it."""
        while True:
            with contextlib.suppress(BudgetPreempted):
                return await self._load(job, sources, vision_spec or VisionSpec(), settings)
            job.close()
            await asyncio.sleep(0)

    async def _open(self, job: MediaJob, sources: list[Source]) -> list[Opener]:
        """Open or download the sources concurrently. One that fails cancels the others."""
        # Not the job's token, which must outlive an attempt that has to start again.
        token, slots = CancelToken(), asyncio.Semaphore(_CONCURRENT_SOURCES)

        async def open_one(source: Source) -> Opener:
            async with slots:
                with _errors_naming(source):
                    return await self._sources.opener(source, job.reserve, token)

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(open_one(source)) for source in sources]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _load(
        self, job: MediaJob, sources: list[Source], vision_spec: VisionSpec, settings: Settings
    ) -> list[Media]:
        # Headers come first, so a request that cannot fit, or has a bad part, decodes nothing.
        planned: list[tuple[Source, Opener, ImagePlan | VideoPlan | None]] = []
        for source, opener in zip(sources, await self._open(job, sources), strict=True):
            with _errors_naming(source):
                work = functools.partial(_plan, source, opener, vision_spec, settings, job.token)
                planned.append((source, opener, await self._pool.run(job.token, work)))
        plans = [plan for *_, plan in planned if plan]
        kept = sum(plan.kept_pixels for plan in plans) * _KEPT_BYTES
        await job.reserve(kept + max((plan.working_bytes for plan in plans), default=0))
        before_audio = job.held

        native = vision_spec.native_video and settings.video_mode == "auto"
        parts: list[Media] = []
        for source, opener, plan in planned:
            with _errors_naming(source):
                if plan is None:
                    sound = await load_sound(job, self._pool, source, opener, settings)
                    if sound is None:
                        raise ServeError("it has no sound")
                    parts.append(sound)
                    continue
                decoding = functools.partial(_decode, source, opener, plan, native, job)
                part = await self._pool.run(job.token, decoding)
                if isinstance(part, Clip) and settings.video_transcriber:
                    part = replace(
                        part, sound=await load_sound(job, self._pool, source, opener, settings)
                    )
                parts.append(part)
        job.shrink_to(kept + job.held - before_audio)
        return parts


@contextlib.contextmanager
def _errors_naming(source: Source) -> Iterator[None]:
    """Turn any failure in the block into a `ServeError` that names the request's part."""
    try:
        yield
    except BudgetPreempted:
        raise
    except Exception as error:
        # Decoders raise all kinds of things at a damaged file.
        known = error if isinstance(error, ServeError) else None
        cause = known or f"it is truncated or damaged ({describe(error, 200)})"
        fault = known.fault if known else Fault.INVALID
        raise ServeError(f"`{source.where}`: {cause}", fault, source.where) from None


def _plan(
    source: Source, opener: Opener, vision_spec: VisionSpec, settings: Settings, token: CancelToken
) -> "ImagePlan | VideoPlan | None":
    """Plan a source's decoding. Audio has no plan: its length is known only once it is decoded."""
    from mlxserve.media import image, video

    pixels = min(settings.image_max_pixels, vision_spec.max_pixels or settings.image_max_pixels)
    edges = filter(None, [vision_spec.max_edge, source.low_detail and LOW_DETAIL_EDGE])
    bounds = Bounds(pixels, min(edges, default=None))
    with opener() as file:
        if not file.seek(0, io.SEEK_END):
            raise ServeError("it is empty")
        if source.kind == "audio":
            return None
        if source.kind == "image" and (image_plan := image.plan(file, bounds)):
            return image_plan
        fps, max_frames = source.fps or settings.fps, source.max_frames or settings.video_max_frames
        return video.plan(file, source, fps, max_frames, bounds, token)


def _decode(
    source: Source, opener: Opener, plan: "ImagePlan | VideoPlan", native: bool, job: MediaJob
) -> Picture | Clip:
    """Decode an image or a video, and put its pixels in the job."""
    from mlxserve.media import image, video

    def picture(pixels: Pixels, low_detail: bool) -> Picture:
        job.content[pixels.digest] = pixels.rgb
        return Picture(
            source.where, pixels.width, pixels.height, pixels.digest, low_detail, source.uuid
        )

    with opener() as file:
        if isinstance(plan, image.ImagePlan):
            return picture(image.decode(file, plan, job.token), source.low_detail)
        frames = video.decode(file, plan, job.token)
    # Low detail keeps a model that cuts pictures into tiles from doing so to every frame.
    pictures = [picture(frame, low_detail=True) for frame in frames.values()]
    return Clip(source.where, pictures, list(frames), plan.duration, native, source.uuid)
