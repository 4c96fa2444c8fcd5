"""Chooses the times at which a video's frames are taken: evenly, or by its scenes."""

import itertools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mlxserve.protocol.errors import ServeError

if TYPE_CHECKING:
    from mlxserve.media.scenes import Scene

DEFAULT_FPS = 2.0
DEFAULT_FRAMES = 16
# The most frames that are looked at in search of scenes, however long a video is.
MAX_THUMBNAILS = 1500


@dataclass(frozen=True)
class Sampling:
    """Which frames of a video are asked for."""

    by_scene: bool
    max_frames: int
    # The rate of even frames, if one was asked for.
    fps: float | None = None
    start: float = 0.0
    end: float | None = None


@dataclass(frozen=True)
class Choice:
    """The times of the frames to show."""

    # A frame for each distinct scene that has one, the most important first.
    scene_times: list[float]
    # Even samples, which may be moved a little to save decoding.
    sample_times: list[float]
    # How many distinct scenes there are, if they were looked for.
    num_scenes: int | None = None


def sample_times(
    duration: float, fps: float, max_frames: int, start: float = 0, end: float | None = None
) -> list[float]:
    """Return a time every 1/fps seconds, thinned evenly to `max_frames`, keeping both ends."""
    count = count_samples(duration, fps, start, end)
    kept = min(count, max_frames)
    return [start + round(index * (count - 1) / max(kept - 1, 1)) / fps for index in range(kept)]


def count_samples(duration: float, fps: float, start: float = 0, end: float | None = None) -> int:
    """How many times there are, 1/fps seconds apart, between `start` and `end`."""
    if start and start >= duration:
        raise ServeError(f"`start` is {start:g} s, but the video ends at {duration:.2f} s")
    span = min(duration, end or math.inf) - start
    return max(1, math.ceil(span * fps - 1e-6))


def choose_times(scenes: list["Scene"], max_frames: int, start: float, end: float) -> Choice:
    """Give each distinct scene a frame, and spread the other frames over what moves."""
    if len(scenes) == 1 and scenes[0].is_moving:
        return Choice([], sample_times(end, DEFAULT_FPS, max_frames, start), num_scenes=1)
    first_showings: dict[int, Scene] = {}
    for scene in scenes:
        first_showings.setdefault(scene.picture, scene)
    distinct = list(first_showings.values())
    ranked = _by_importance(distinct, max_frames)
    scene_times = [scene.time for scene in ranked[:max_frames]]

    # However many cuts there are elsewhere, long motion keeps half of what even frames give it.
    if len(distinct) > max_frames:
        spacing = 2 * (end - start) / max_frames
        samples = _motion_samples(scenes, scene_times, max_frames // 2, spacing)
        return Choice(scene_times[: max_frames - len(samples)], samples, len(distinct))

    samples = []
    # Without this, a dialog that came and went would seem to be there at the end.
    if scenes[-1].picture != distinct[-1].picture and len(distinct) < max_frames:
        samples.append(scenes[-1].time)
    spacing = max(1 / DEFAULT_FPS, (end - start) / max_frames / 4)
    taken = scene_times + samples
    samples += _motion_samples(scenes, taken, max_frames - len(taken), spacing)
    return Choice(scene_times, sorted(samples), len(distinct))


def _by_importance(scenes: list["Scene"], max_frames: int) -> list["Scene"]:
    """Order scenes: the first, then brief events, then whichever is furthest from all before it."""
    events = sorted(
        (scene for scene in scenes[1:] if scene.is_event), key=lambda scene: scene.start - scene.end
    )
    ranked = [scenes[0], *events[: max_frames // 2]]
    while len(ranked) < min(len(scenes), max_frames):
        taken = [scene.time for scene in ranked]
        ranked.append(max(scenes, key=lambda scene: min(abs(scene.time - t) for t in taken)))
    return ranked


def _motion_samples(
    scenes: list["Scene"], taken: list[float], count: int, min_spacing: float
) -> list[float]:
    """Up to `count` more times in the moving scenes, spread evenly between those that are taken."""
    stretches: list[tuple[float, float]] = []
    for is_moving, group in itertools.groupby(scenes, lambda scene: scene.is_moving):
        if is_moving:
            moving = list(group)
            start, end = moving[0].start, moving[-1].end
            # Lasting motion is taken to go on until a still picture was seen.
            if end - start > 2 * min_spacing:
                start = max((scene.end for scene in scenes if scene.end <= start), default=start)
                end = min((scene.start for scene in scenes if scene.start >= end), default=end)
            inside = sorted(time for time in taken if start < time < end)
            stretches += itertools.pairwise([start, *inside, end])
    if not stretches:
        return []
    counts = [0] * len(stretches)

    def next_spacing(place: int) -> float:
        first, last = stretches[place]
        return (last - first) / (counts[place] + 2)

    for _ in range(count):
        widest = max(range(len(stretches)), key=next_spacing)
        if next_spacing(widest) < min_spacing:
            break
        counts[widest] += 1
    return [
        first + (last - first) * step / (num_samples + 1)
        for (first, last), num_samples in zip(stretches, counts, strict=True)
        for step in range(1, num_samples + 1)
    ]
