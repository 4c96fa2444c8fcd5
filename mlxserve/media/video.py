"""Frames of a clip, by timestamp. Only those that are kept are converted, and none is stored."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import av
from PIL import Image

from mlxserve.core.errors import ServeError
from mlxserve.core.parts import Source
from mlxserve.media.container import Track, measure, open_track
from mlxserve.media.pixels import Bounds, Pixels
from mlxserve.media.pool import CancelToken
from mlxserve.media.timeline import sample_times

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
class Reel:
    source_size: tuple[int, int]
    size: tuple[int, int]
    duration: float
    times: list[float]
    key_frames: list[float]

    @property
    def kept_pixels(self) -> int:
        return self.size[0] * self.size[1] * len(self.times)

    @property
    def working_bytes(self) -> int:
        return self.source_size[0] * self.source_size[1] * _DECODER_BYTES


def plan(
    file: BinaryIO, source: Source, fps: float, max_frames: int, bounds: Bounds, token: CancelToken
) -> Reel:
    with open_track(file) as track:
        stream = track.stream
        duration = measure(track, token)
        times = sample_times(duration, fps, max_frames, source.start, source.end)
        pixels = min(bounds.pixels, FRAME_PIXELS, CLIP_PIXELS // len(times))
        shown_width = stream.width * float(stream.sample_aspect_ratio or 1)
        size = Bounds(pixels, bounds.edge).fit(shown_width, stream.height)
        return Reel((stream.width, stream.height), size, duration, times, track.key_frames())


def decode(file: BinaryIO, reel: Reel, token: CancelToken) -> dict[float, Pixels]:
    """By each frame's own time. One that stays on screen over several samples is kept once."""
    frames: dict[float, Pixels] = {}
    with open_track(file) as track:
        if (track.stream.width, track.stream.height) != reel.source_size:
            raise ServeError("the file changed while it was read")
        rotation = None
        for time, frame in _shown(track, reel, token):
            rotation = frame.rotation if rotation is None else rotation
            if time not in frames:
                frames[time] = Pixels.of(_scaled(frame, reel.size).rotate(rotation, expand=True))
    return frames


def _shown(track: Track, reel: Reel, token: CancelToken) -> Iterator[tuple[float, av.VideoFrame]]:
    """The frame that is on screen at each of the reel's times."""
    spacing = (reel.times[-1] - reel.times[0]) / max(len(reel.times) - 1, 1)
    slack = spacing / 10 if spacing >= _SPARSE_SECONDS else 0
    frames = _timed(track, token)
    shown = upcoming = None
    position = 0.0
    for time in reel.times:
        # Seeking pays only past a key frame. Otherwise it would decode the same frames again.
        passed = bisect.bisect_right(reel.key_frames, time)
        if passed and reel.key_frames[passed - 1] > position:
            # Indexes hold decoding times, which run ahead, so a seek can land too late.
            for target in (time, *reversed(reel.key_frames[max(passed - 3, 0) : passed - 1])):
                track.seek(target)
                frames, shown = _timed(track, token), None
                upcoming = next(frames, None)
                if upcoming and upcoming[0] <= time + _ROUNDING:
                    break
        aim = time if time in (reel.times[0], reel.times[-1]) else time - slack
        while upcoming := upcoming or next(frames, None):
            position = upcoming[0]
            if shown and position > aim + _ROUNDING:
                break
            shown, upcoming = upcoming, None
        if shown is None:
            raise ServeError(f"it is truncated or damaged: no frame decodes at {time:.1f} s")
        yield shown


def _timed(track: Track, token: CancelToken) -> Iterator[tuple[float, av.VideoFrame]]:
    for packet in track.container.demux(track.stream):
        token.check()
        for frame in packet.decode():
            timestamp = frame.dts if frame.pts is None else frame.pts
            if isinstance(frame, av.VideoFrame) and timestamp is not None:
                yield max(track.seconds(timestamp), 0.0), frame


def _scaled(frame: av.VideoFrame, size: tuple[int, int]) -> Image.Image:
    plane = frame.reformat(*size, format="rgba", interpolation="AREA").planes[0]
    return Image.frombytes("RGBA", size, bytes(plane), "raw", "RGBA", plane.line_size)
