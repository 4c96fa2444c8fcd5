"""Turns all of a request's sources into pictures and clips, or into one error that names a part."""

import asyncio
import contextlib
import functools
import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from mlxserve.core.errors import Fault, ServeError, describe
from mlxserve.core.parts import Clip, Picture, Sight, Source
from mlxserve.core.settings import Settings
from mlxserve.media.allowlist import Allowlist
from mlxserve.media.budget import Budget, MustYield
from mlxserve.media.pixels import Bounds, Pixels
from mlxserve.media.pool import Pool, Token
from mlxserve.media.sources import Opener, Sources

# The decoders are imported on the pool, when first needed: they would slow every launch.
if TYPE_CHECKING:
    from mlxserve.media.image import Still
    from mlxserve.media.video import Reel

LOW_DETAIL_EDGE = 512
# A kept pixel is three bytes here and in the worker, and three floats once it is processed.
_KEPT_BYTES = 15


@dataclass
class Job:
    """One request's media. Its memory stays reserved until `release`."""

    budget: Budget
    age: int
    token: Token = field(default_factory=Token)
    # Each picture's RGB bytes, by digest.
    pixels: dict[bytes, bytes] = field(default_factory=dict)

    async def reserve(self, size: int) -> None:
        await self.budget.grow(self.age, size)

    def release(self) -> None:
        self.pixels.clear()
        self.budget.shrink_to(self.age, 0)


class Loader:
    def __init__(self, settings: Settings, allowlist: Allowlist | None) -> None:
        self.budget = Budget(settings.media_bytes)
        self._pool = Pool()
        self._sources = Sources(settings, self._pool, allowlist)

    def job(self) -> Job:
        return Job(self.budget, self.budget.enter())

    async def close(self) -> None:
        await self._sources.close()
        self._pool.close()

    async def load(
        self, job: Job, sources: list[Source], sight: Sight, settings: Settings
    ) -> list[Picture | Clip]:
        while True:
            with contextlib.suppress(MustYield):
                return await self._load(job, sources, sight, settings)
            job.release()
            await asyncio.sleep(0)

    async def _load(
        self, job: Job, sources: list[Source], sight: Sight, settings: Settings
    ) -> list[Picture | Clip]:
        # Headers come first, so a request that cannot fit, or has a bad part, decodes nothing.
        planned: list[tuple[Source, Opener, Still | Reel]] = []
        for source in sources:
            with _naming(source):
                opener = await self._sources.opener(source.location, job.reserve, job.token)
                work = functools.partial(_plan, source, opener, sight, settings, job.token)
                planned.append((source, opener, await self._pool.run(job.token, work)))
        kept = sum(plan.kept_pixels for *_, plan in planned) * _KEPT_BYTES
        await job.reserve(kept + max(plan.working_bytes for *_, plan in planned))

        native = sight.native_video and settings.video_mode == "auto"
        parts = []
        for source, opener, plan in planned:
            with _naming(source):
                decoding = functools.partial(_decode, source, opener, plan, native, job)
                parts.append(await self._pool.run(job.token, decoding))
        self.budget.shrink_to(job.age, kept)
        return parts


@contextlib.contextmanager
def _naming(source: Source) -> Iterator[None]:
    try:
        yield
    except MustYield:
        raise
    except Exception as error:
        # Decoders raise all kinds of things at a damaged file.
        known = isinstance(error, ServeError)
        cause = error if known else f"it is truncated or damaged ({describe(error, 200)})"
        raise ServeError(f"`{source.where}`: {cause}", Fault.INVALID, source.where) from None


def _plan(
    source: Source, opener: Opener, sight: Sight, settings: Settings, token: Token
) -> "Still | Reel":
    from mlxserve.media import image, video

    pixels = min(settings.image_max_pixels, sight.max_pixels or settings.image_max_pixels)
    edges = filter(None, [sight.max_edge, source.low_detail and LOW_DETAIL_EDGE])
    bounds = Bounds(pixels, min(edges, default=None))
    with opener() as file:
        if not file.seek(0, io.SEEK_END):
            raise ServeError("it is empty")
        if not source.is_video and (still := image.plan(file, bounds)):
            return still
        fps, max_frames = source.fps or settings.fps, source.max_frames or settings.video_max_frames
        return video.plan(file, source, fps, max_frames, bounds, token)


def _decode(
    source: Source, opener: Opener, plan: "Still | Reel", native: bool, job: Job
) -> Picture | Clip:
    from mlxserve.media import image, video

    def picture(pixels: Pixels, low_detail: bool) -> Picture:
        job.pixels[pixels.digest] = pixels.rgb
        return Picture(source.where, pixels.width, pixels.height, pixels.digest, low_detail)

    with opener() as file:
        if isinstance(plan, image.Still):
            return picture(image.decode(file, plan, job.token), source.low_detail)
        frames = video.decode(file, plan, job.token)
    # Low detail keeps a model that cuts pictures into tiles from doing so to every frame.
    pictures = [picture(frame, low_detail=True) for frame in frames.values()]
    return Clip(source.where, pictures, list(frames), plan.duration, native)
