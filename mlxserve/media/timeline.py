"""Chooses the times at which a video's frames are sampled."""

import math

from mlxserve.protocol.errors import ServeError


def sample_times(
    duration: float, fps: float, max_frames: int, start: float = 0, end: float | None = None
) -> list[float]:
    """Return a time every 1/fps seconds, thinned evenly to `max_frames`, keeping both ends."""
    if start and start >= duration:
        raise ServeError(f"`start` is {start:g} s, but the video ends at {duration:.2f} s")
    span = min(duration, math.inf if end is None else end) - start
    count = max(1, math.ceil(span * fps - 1e-6))
    kept = min(count, max_frames)
    return [start + round(index * (count - 1) / max(kept - 1, 1)) / fps for index in range(kept)]
