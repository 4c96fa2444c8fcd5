"""Samples a video's frames by timestamp. Only the sampled ones are converted and kept."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import av
from PIL import Image

from mlxserve.media.colour import ColourTags, from_tags
from mlxserve.media.container import VideoTrack, measure_duration, open_track, video_tracks
from mlxserve.media.pixels import Bounds, Pixels
from mlxserve.media.pool import CancelToken
from mlxserve.media.timeline import sample_times
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.parts import Source

# A frame is at most 960 x 540 or the like. Past 64 frames they shrink, which bounds a clip's cost.
FRAME_PIXELS = 2**19
CLIP_PIXELS = 2**25
# A decoder keeps up to 16 frames for reference, and one for each thread, at 1.5 bytes a pixel.
_DECODER_BYTES = 32
# Containers round timestamps, most of them to the millisecond.
_ROUNDING = 0.002
# Samples this far apart may come a tenth of that early, which saves most of the decoding.
_SPARSE_SECONDS = 5.0


@dataclass(frozen=True)
class VideoPlan:
    """Which frames of a video will be decoded, at what size, and the memory that takes."""

    source_size: tuple[int, int]
    size: tuple[int, int]
    duration: float
    times: list[float]
    key_frames: list[float]
    has_sound: bool
    num_tracks: int

    def notices(self, label: str) -> list[str]:
        if self.num_tracks == 1:
            return []
        return [
            f"left out all but the default one of the {self.num_tracks} video tracks in {label}"
        ]

    @property
    def kept_pixels(self) -> int:
        return self.size[0] * self.size[1] * len(self.times)

    @property
    def working_bytes(self) -> int:
        return self.source_size[0] * self.source_size[1] * _DECODER_BYTES


def plan(
    file: BinaryIO, source: Source, fps: float, max_frames: int, bounds: Bounds, token: CancelToken
) -> VideoPlan:
    """Choose the sample times and the frame size, without decoding."""
    with open_track(file) as track:
        stream = track.stream
        duration = measure_duration(track, token)
        times = sample_times(duration, fps, max_frames, source.start, source.end)
        pixels = min(bounds.pixels, FRAME_PIXELS, CLIP_PIXELS // len(times))
        shown_width = stream.width * float(stream.sample_aspect_ratio or 1)
        size = Bounds(pixels, bounds.edge).fit(shown_width, stream.height)
        source_size, has_sound = (stream.width, stream.height), bool(track.container.streams.audio)
        num_tracks = len(video_tracks(track.container))
        return VideoPlan(
            source_size, size, duration, times, track.key_frames(), has_sound, num_tracks
        )


def decode(file: BinaryIO, video_plan: VideoPlan, token: CancelToken) -> dict[float, Pixels]:
    """Return the sampled frames by their own times. One that spans samples is kept once."""
    frames: dict[float, Pixels] = {}
    with open_track(file) as track:
        if (track.stream.width, track.stream.height) != video_plan.source_size:
            raise ServeError("the file changed while it was read")
        rotation = None
        for time, frame in _sampled_frames(track, video_plan, token):
            rotation = frame.rotation if rotation is None else rotation
            if time not in frames:
                frames[time] = Pixels.of(
                    _scaled(frame, video_plan.size).rotate(rotation, expand=True)
                )
    return frames


def _sampled_frames(
    track: VideoTrack, video_plan: VideoPlan, token: CancelToken
) -> Iterator[tuple[float, av.VideoFrame]]:
    """Yield the frame that is on screen at each of the plan's times."""
    spacing = (video_plan.times[-1] - video_plan.times[0]) / max(len(video_plan.times) - 1, 1)
    slack = spacing / 10 if spacing >= _SPARSE_SECONDS else 0
    frames = _timed_frames(track, token)
    shown = upcoming = None
    position = 0.0
    for time in video_plan.times:
        # Seeking pays only past a key frame. Otherwise it would decode the same frames again.
        passed = bisect.bisect_right(video_plan.key_frames, time)
        if passed and video_plan.key_frames[passed - 1] > position:
            # Indexes hold decoding times, which run ahead, so a seek can land too late.
            for target in (time, *reversed(video_plan.key_frames[max(passed - 3, 0) : passed - 1])):
                track.seek(target)
                frames, shown = _timed_frames(track, token), None
                upcoming = next(frames, None)
                if upcoming and upcoming[0] <= time + _ROUNDING:
                    break
        aim = time if time in (video_plan.times[0], video_plan.times[-1]) else time - slack
        while upcoming := upcoming or next(frames, None):
            position = upcoming[0]
            if shown and position > aim + _ROUNDING:
                break
            shown, upcoming = upcoming, None
        if shown is None:
            raise ServeError(f"it is truncated or damaged: no frame decodes at {time:.1f} s")
        yield shown


def _timed_frames(track: VideoTrack, token: CancelToken) -> Iterator[tuple[float, av.VideoFrame]]:
    """Yield each frame from the current position on, with its time."""
    for packet in track.container.demux(track.stream):
        token.check()
        for frame in packet.decode():
            timestamp = frame.dts if frame.pts is None else frame.pts
            if isinstance(frame, av.VideoFrame) and timestamp is not None:
                yield max(track.seconds(timestamp), 0.0), frame


def _scaled(frame: av.VideoFrame, size: tuple[int, int]) -> Image.Image:
    """Scale a frame, and convert it to sRGB."""
    tags = ColourTags(frame.color_primaries, frame.color_trc)
    if tags.need_conversion:
        deep = frame.reformat(*size, format="rgba64le", interpolation="AREA")
        return from_tags(deep.to_ndarray().astype("uint16", copy=False), tags)
    plane = frame.reformat(*size, format="rgba", interpolation="AREA").planes[0]
    return Image.frombytes("RGBA", size, bytes(plane), "raw", "RGBA", plane.line_size)
