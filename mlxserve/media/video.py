"""Chooses a video's frames and decodes them. Only the chosen ones are converted and kept."""

from typing import BinaryIO

import av
import numpy as np
from PIL import Image

from mlxserve.media.colour import ColourTags, from_tags
from mlxserve.media.container import VideoTrack, measure_duration, open_track, video_tracks
from mlxserve.media.frames import FrameIndex, decode_frames, index_frames
from mlxserve.media.pixels import Bounds, Pixels
from mlxserve.media.pool import CancelToken
from mlxserve.media.scan import scan
from mlxserve.media.scenes import find_scenes
from mlxserve.media.timeline import (
    DEFAULT_FPS,
    Choice,
    Sampling,
    choose_times,
    count_samples,
    sample_times,
)
from mlxserve.media.video_plan import DecodedVideo, VideoPlan
from mlxserve.protocol.errors import ServeError

# Samples this far apart may be moved by a tenth of that, which saves most of the decoding.
_SPARSE_SECONDS = 5.0


def plan(file: BinaryIO, sampling: Sampling, bounds: Bounds, token: CancelToken) -> VideoPlan:
    """Read a video's size and length, without decoding."""
    with open_track(file) as track:
        duration = measure_duration(track, token)
        # This refuses a start that is past the end.
        count_samples(duration, DEFAULT_FPS, sampling.start)
        return VideoPlan(
            sampling,
            bounds,
            source_size=(track.stream.width, track.stream.height),
            pixel_aspect=float(track.stream.sample_aspect_ratio or 1),
            duration=duration,
            has_sound=bool(track.container.streams.audio),
            num_tracks=len(video_tracks(track.container)),
        )


def decode(file: BinaryIO, video_plan: VideoPlan, token: CancelToken) -> DecodedVideo:
    """Choose the frames and decode them. One that lasts for several samples is kept once."""
    with open_track(file) as track:
        if (track.stream.width, track.stream.height) != video_plan.source_size:
            raise ServeError("the file changed while it was read")
        index = index_frames(track, video_plan.sampling.start, video_plan.end, token)
        choice = _choose(track, index, video_plan, token)
        scene_frames = [index.on_screen(time) for time in choice.scene_times]
        numbers = {*scene_frames, *_sampled_frames(index, choice.sample_times)}
        size = video_plan.frame_size(len(numbers))
        frames: dict[float, Pixels] = {}
        rotation = None
        for number, frame in decode_frames(track, index, numbers, token):
            if rotation is None:
                rotation = frame.rotation
            upright = _scaled(frame, size).rotate(rotation, expand=True)
            frames[_time_of(index, number)] = Pixels.of(upright)
    for number in sorted(numbers):
        if _time_of(index, number) not in frames:
            raise _damaged(_time_of(index, number))
    scene_times = [_time_of(index, number) for number in scene_frames]
    return DecodedVideo(dict(sorted(frames.items())), scene_times, choice.num_scenes)


def _choose(
    track: VideoTrack, index: FrameIndex, video_plan: VideoPlan, token: CancelToken
) -> Choice:
    sampling, max_frames = video_plan.sampling, video_plan.max_frames
    if not sampling.by_scene:
        fps = sampling.fps or DEFAULT_FPS
        return Choice([], sample_times(index.end, fps, max_frames, index.start))
    thumbnails = scan(track, index, token)
    if not thumbnails:
        raise _damaged(index.start)
    is_short = video_plan.num_samples <= sampling.max_frames
    scenes = find_scenes(thumbnails, is_short, token)
    return choose_times(scenes, max_frames, index.start, index.end)


def _sampled_frames(index: FrameIndex, times: list[float]) -> list[int]:
    """The frame for each of these times. Between distant neighbours, it is a cheap one nearby."""
    numbers = [index.on_screen(time) for time in times]
    key_times = index.times[index.key_frames]
    for place in range(1, len(times) - 1):
        before, time, after = times[place - 1 : place + 2]
        spacing = min(time - before, after - time)
        if spacing < _SPARSE_SECONDS:
            continue
        nearest_key = float(key_times[np.abs(key_times - time).argmin()])
        is_near = abs(nearest_key - time) <= spacing / 10
        numbers[place] = index.on_screen(nearest_key if is_near else time - spacing / 10)
    return numbers


def _damaged(time: float) -> ServeError:
    return ServeError(f"it is truncated or damaged: no frame decodes at {time:.1f} s")


def _time_of(index: FrameIndex, number: int) -> float:
    return max(float(index.times[number]), 0.0)


def _scaled(frame: av.VideoFrame, size: tuple[int, int]) -> Image.Image:
    """Scale a frame, and convert it to sRGB."""
    tags = ColourTags(frame.color_primaries, frame.color_trc)
    if tags.need_conversion:
        deep = frame.reformat(*size, format="rgba64le", interpolation="AREA")
        return from_tags(deep.to_ndarray().astype("uint16", copy=False), tags)
    plane = frame.reformat(*size, format="rgba", interpolation="AREA").planes[0]
    return Image.frombytes("RGBA", size, bytes(plane), "raw", "RGBA", plane.line_size)
