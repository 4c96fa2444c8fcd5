"""What is to be decoded from a video, what came of it, and what the user is told of that."""

from dataclasses import dataclass

from mlxserve.media.pixels import Bounds, Pixels
from mlxserve.media.timeline import (
    DEFAULT_FPS,
    DEFAULT_FRAMES,
    MAX_THUMBNAILS,
    Sampling,
    count_samples,
)
from mlxserve.protocol.parts import Source, VisionSpec
from mlxserve.settings.declared import MAX_FRAMES, Settings

# A frame is at most 960 x 540 or the like. Past 64 frames they shrink, which bounds a clip's cost.
FRAME_PIXELS = 2**19
CLIP_PIXELS = 2**25
# A decoder keeps up to 16 frames for reference, and one for each thread, at 1.5 bytes a pixel.
_DECODER_BYTES = 32
# The index of a second's packets, with the work on it, at 60 frames a second.
_INDEX_BYTES_PER_SECOND = 6000
_THUMBNAIL_BYTES = 14_000


def sampling_for(source: Source, spec: VisionSpec, settings: Settings) -> Sampling:
    """Combine a part's options with the settings. The part's own come first."""
    fps = source.fps or settings.fps
    if source.sampling:
        by_scene = source.sampling == "scenes"
    elif source.fps:
        by_scene = False
    elif settings.video_sampling != "auto":
        by_scene = settings.video_sampling == "scenes"
    else:
        needs_even_frames = spec.untimed_video and settings.video_mode == "auto"
        by_scene = not fps and not needs_even_frames
    if by_scene:
        fps = None
    max_frames = source.max_frames or settings.video_max_frames
    if max_frames is None:
        max_frames = MAX_FRAMES if fps else DEFAULT_FRAMES
    return Sampling(by_scene, max_frames, fps, source.start, source.end)


@dataclass(frozen=True)
class VideoPlan:
    """What a video's header says, and the memory that sampling it takes."""

    sampling: Sampling
    bounds: Bounds
    source_size: tuple[int, int]
    pixel_aspect: float
    duration: float
    has_sound: bool
    num_tracks: int
    # The most frames that there is memory for.
    frames_in_memory: int = MAX_FRAMES

    @property
    def end(self) -> float:
        return min(self.duration, self.sampling.end or self.duration)

    @property
    def num_samples(self) -> int:
        """How many frames the rate gives, before any limit."""
        fps = self.sampling.fps or DEFAULT_FPS
        return count_samples(self.duration, fps, self.sampling.start, self.end)

    @property
    def max_frames(self) -> int:
        return min(self.sampling.max_frames, self.num_samples, self.frames_in_memory)

    def frame_size(self, num_frames: int) -> tuple[int, int]:
        pixels = min(self.bounds.pixels, FRAME_PIXELS, CLIP_PIXELS // num_frames)
        width, height = self.source_size
        return Bounds(pixels, self.bounds.edge).fit(width * self.pixel_aspect, height)

    @property
    def kept_pixels(self) -> int:
        width, height = self.frame_size(1)
        return min(width * height * self.max_frames, CLIP_PIXELS)

    @property
    def working_bytes(self) -> int:
        width, height = self.source_size
        span = self.end - self.sampling.start
        size = width * height * _DECODER_BYTES + int(span * _INDEX_BYTES_PER_SECOND)
        if self.sampling.by_scene:
            size += min(self.num_samples, MAX_THUMBNAILS) * _THUMBNAIL_BYTES
        return size

    def notices(self, label: str) -> list[str]:
        notices = []
        if self.num_tracks > 1:
            tracks = f"the {self.num_tracks} video tracks in {label}"
            notices.append(f"left out all but the default one of {tracks}")
        if self.max_frames < min(self.sampling.max_frames, self.num_samples):
            cause = "no more fit in --media-memory"
            notices.append(f"left out all but {self.max_frames} frames of {label}: {cause}")
        elif self.sampling.fps and self.max_frames < self.num_samples:
            frames = f"{self.max_frames} of the {self.num_samples} frames"
            cause = f"{self._limit} is {self.max_frames}. Use `start` and `end` for more of a part"
            notices.append(f"left out all but {frames} that `fps` gives for {label}: {cause}")
        return notices

    @property
    def _limit(self) -> str:
        return "the limit" if self.max_frames == MAX_FRAMES else "`max_frames`"


@dataclass(frozen=True)
class DecodedVideo:
    """The frames that were chosen from a video."""

    # By their own times, in order.
    frames: dict[float, Pixels]
    # The times of those that each stand for a distinct scene, the most important first.
    scene_times: list[float]
    # How many distinct scenes there are, if they were looked for.
    num_scenes: int | None

    def notices(self, label: str) -> list[str]:
        if not self.scene_times or self.num_scenes in (None, len(self.scene_times)):
            return []
        scenes = f"{len(self.scene_times)} of the {self.num_scenes} distinct scenes in {label}"
        advice = "raise `max_frames`, or ask about a part with `start` and `end`"
        return [f"left out all but {scenes}: {advice}"]
