"""Chooses which frames to look at in search of scenes, with a bound on the decoding.

A short or small clip is looked at twice a second. In a longer one, that would take minutes. There
the key frames are looked at, and the places where the packets' sizes hint that something changed.
Work is counted and never timed, so the same file always gives the same frames.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from mlxserve.media.container import VideoTrack
from mlxserve.media.frames import FrameIndex, Integers, decode_frames
from mlxserve.media.pool import CancelToken
from mlxserve.media.thumbnails import Thumbnail, changed_cells
from mlxserve.media.timeline import MAX_THUMBNAILS

Floats = NDArray[np.float64]

STEP_SECONDS = 0.5
# Work is counted in pixels. A byte of a packet, and a frame's fixed cost, are worth this many.
_BYTE_WORK, _FRAME_WORK = 400, 100_000
# The work allowed for each ten minutes of video: a few seconds of one core.
_WORK_ALLOWED = 8e9
_ALLOWANCE_SECONDS = 600
# A step's bytes are compared with those of this many steps around it.
_BASELINE_STEPS = 81
# A step is unusual if it is this many standard deviations from them, or the second for seconds.
_DEVIATIONS, _LASTING_DEVIATIONS = 3.0, 1.5
_MIN_DEVIATION_BYTES = 10
_SMOOTHED_STEPS = 5
# A picture is noisy if its usual packet is larger than this. A still one's are nearly empty.
_NOISY_BYTES = 150
# The fewest bytes that a new scene takes, as a share of a key frame.
_SMALLEST_CHANGE = 0.003
# If this share of a picture changes, the camera moves.
_WHOLE_PICTURE = 0.35


@dataclass(frozen=True)
class _Hint:
    """Times that are worth looking at, and how much."""

    times: list[float]
    weight: float


def scan(track: VideoTrack, index: FrameIndex, token: CancelToken) -> list[Thumbnail]:
    """Return thumbnails of the frames that are worth looking at, in the order of their times."""
    scaler = VideoReformatter()

    def look_at(numbers: Iterable[int]) -> dict[int, Thumbnail]:
        thumbnails = {}
        for number, frame in decode_frames(track, index, numbers, token):
            time = max(float(index.times[number]), index.start)
            thumbnails[number] = Thumbnail.of(frame, time, index.replaced_at(number), scaler)
        return thumbnails

    work = work_of(track, index)
    span = index.end - index.start
    allowed = work_allowed(span)
    if work.sum() <= allowed and span <= MAX_THUMBNAILS * STEP_SECONDS:
        seen = look_at(map(index.on_screen, np.arange(index.start, index.end, STEP_SECONDS)))
    else:
        key_frames = _key_frames(index, work, allowed)
        followers = _followers(index, key_frames)
        ends = int(index.shown[0]), index.on_screen(index.end - STEP_SECONDS)
        seen = look_at([*ends, *key_frames, *followers.values()])
        in_motion = _settle_followers(index, seen, key_frames, followers, token)
        hints = _hints(index, index.times[key_frames], in_motion)
        hinted = _hinted_frames(index, hints, work, 2 * allowed, MAX_THUMBNAILS - len(seen))
        seen |= look_at(hinted - seen.keys())
    return sorted(seen.values(), key=lambda thumbnail: thumbnail.time)


def work_of(track: VideoTrack, index: FrameIndex) -> Integers:
    """An estimate of what decoding each frame takes."""
    return track.stream.width * track.stream.height + _FRAME_WORK + _BYTE_WORK * index.sizes


def work_allowed(seconds: float) -> float:
    """The work to spend on key frames. Hints may take twice as much."""
    return _WORK_ALLOWED * max(seconds / _ALLOWANCE_SECONDS, 1)


def _followers(index: FrameIndex, key_frames: list[int]) -> dict[int, int]:
    """By key frame, the frame that is stored next, which is cheap and shows motion."""
    stored_next = np.intersect1d(np.array(key_frames, int) + 1, index.shown)
    predicted = np.setdiff1d(stored_next, index.key_frames)
    return {
        int(number) - 1: int(number)
        for number in predicted
        if index.times[number] > index.times[number - 1]
    }


def _settle_followers(
    index: FrameIndex,
    seen: dict[int, Thumbnail],
    key_frames: list[int],
    followers: dict[int, int],
    token: CancelToken,
) -> NDArray[np.bool_]:
    """Return whether the whole picture moves, at each step, and take the followers out of `seen`.

    One stays where it shows motion that the key frames miss, by repeating in time with them.
    """
    in_motion = np.zeros(_num_steps(index), bool)
    for key_frame, next_key in itertools.zip_longest(key_frames, key_frames[1:]):
        token.check()
        if key_frame not in seen:
            continue
        first, last = seen[key_frame], seen.get(next_key)
        follower = seen.pop(followers.get(key_frame, -1), None)
        moves = last is not None and changed_cells(first, last).mean() > _WHOLE_PICTURE
        if not moves and follower and changed_cells(first, follower).mean() > _WHOLE_PICTURE / 3:
            seen[followers[key_frame]] = follower
            moves = True
        times = np.array([first.time, last.time if last else index.end])
        first_step, last_step = ((times - index.start) / STEP_SECONDS).astype(int)
        in_motion[first_step : last_step + 1] = moves
    return in_motion


def _hinted_frames(
    index: FrameIndex, hints: list[_Hint], work: Integers, allowed: float, max_frames: int
) -> set[int]:
    """The frames of the best hints that this much work reaches."""
    work_before = np.concatenate([[0], np.cumsum(work)])
    chosen: set[int] = set()
    # By key frame, the first frame of its group that is not yet paid for.
    reached: dict[int, int] = {}
    for hint in hints:
        for number in map(index.on_screen, hint.times):
            key_frame = index.key_frame_for(number)
            first = reached.get(key_frame, key_frame)
            cost = max(work_before[number + 1] - work_before[first], 0)
            if cost <= allowed and len(chosen) < max_frames:
                allowed -= cost
                reached[key_frame] = max(first, number + 1)
                chosen.add(number)

    # The frames on the way to those are decoded anyway.
    for key_frame, end in reached.items():
        first_time = max(index.times[key_frame], index.start)
        for time in np.arange(first_time + 1, index.times[end - 1] - STEP_SECONDS, 1.0):
            if len(chosen) < max_frames:
                chosen.add(index.on_screen(time))
    return chosen


def _key_frames(index: FrameIndex, work: Integers, allowed: float) -> list[int]:
    """All key frames, or if they are too many, even ones and those whose size changes most."""
    keys = np.intersect1d(index.key_frames, index.shown)
    if not len(keys):
        return []
    count = max(min(int(allowed / work[keys].mean()), MAX_THUMBNAILS // 2 - 1), 2)
    if len(keys) > count:
        even = np.linspace(0, len(keys) - 1, count // 2).round().astype(int)
        growth = np.abs(np.diff(np.log(index.sizes[keys])))
        changed = np.argsort(-growth, kind="stable")[: count // 2] + 1
        keys = keys[np.union1d(even, changed)]
    return [int(key) for key in keys]


def _hints(index: FrameIndex, key_times: Floats, in_motion: NDArray[np.bool_]) -> list[_Hint]:
    """Find the bursts of unusual packets, and return where to look for each, the best first."""
    surprise = _surprise(index, in_motion)
    edges = np.flatnonzero(np.diff(surprise > 0, prepend=False, append=False))
    bursts = edges.reshape(-1, 2)
    starts = index.start + bursts[:, 0] * STEP_SECONDS
    weights = np.array([surprise[first:last].sum() for first, last in bursts])
    hints = []
    for place, (_, last) in enumerate(bursts):
        begins, ends = starts[place], index.start + last * STEP_SECONDS
        weight = float(weights[place])
        # Within a long burst is whatever moves, or a brief picture between two changes.
        inside = np.arange(begins + 1, ends - STEP_SECONDS, 1.0)
        for rank, time in enumerate(sorted(inside, key=lambda t: abs(2 * t - begins - ends))):
            hints.append(_Hint([time], weight / (1 + rank) ** 2))
        # After it is the picture that it left, which two thumbnails show to be still.
        # That is less urgent if a key frame shows it, before the next change of a like size.
        next_key = key_times[key_times >= ends].min(initial=index.end - STEP_SECONDS)
        between = weights[place + 1 : np.searchsorted(starts, next_key, "right")]
        if not (between > weight / 8).any():
            weight /= 100
        hints.append(_Hint([ends + STEP_SECONDS / 2, ends + 1.5 * STEP_SECONDS], weight))
    return sorted(hints, key=lambda hint: -hint.weight)


def _surprise(index: FrameIndex, in_motion: NDArray[np.bool_]) -> Floats:
    """For each step, how far its packets' bytes are from the usual, or 0 if they are not far."""
    num_steps = _num_steps(index)
    predicted = np.setdiff1d(index.shown, index.key_frames)
    steps = ((index.times[predicted] - index.start) / STEP_SECONDS).astype(int).clip(0)
    sizes = np.bincount(steps, index.sizes[predicted], num_steps).astype(float)
    usual = _running_median(sizes)
    excess = sizes - usual

    # Encoders spend more just after a key frame, or less just before one, whatever is shown.
    key_steps = (np.sort(index.times[index.key_frames]) - index.start) // STEP_SECONDS
    latest_key = (np.searchsorted(key_steps, np.arange(num_steps), "right") - 1).clip(0)
    phases = np.arange(num_steps) - key_steps[latest_key]
    for phase, count in zip(*np.unique(phases, return_counts=True), strict=True):
        if count >= 5:
            excess[phases == phase] -= np.median(excess[phases == phase])

    sudden = np.where(_is_unusual(excess, _DEVIATIONS), np.abs(excess), 0)

    # Something that moves in a noisy picture adds a little to every packet, which shows best in
    # the small ones. So this is a geometric mean, and no frame rate or single packet sways it.
    logs = _smoothed(np.bincount(steps, np.log(index.sizes[predicted]), num_steps))
    counts = _smoothed(np.bincount(steps, minlength=num_steps))
    typical = np.exp(logs / np.maximum(counts, 1))
    noise = _running_median(typical)
    growth = typical - noise
    is_lasting = _is_unusual(growth, _LASTING_DEVIATIONS) & (growth > 0) & (noise > _NOISY_BYTES)
    surprise = np.maximum(sudden, np.where(is_lasting, growth * counts / _SMOOTHED_STEPS, 0))
    # A cursor takes far less than a change that is large enough to count.
    surprise[surprise < _SMALLEST_CHANGE * np.median(index.sizes[index.key_frames])] = 0
    # Where all of the picture moves, sizes wander, and only a cut doubles them.
    return np.where(in_motion & (excess < usual), 0, surprise)


def _num_steps(index: FrameIndex) -> int:
    return int((index.end - index.start) / STEP_SECONDS) + 1


def _is_unusual(excess: Floats, num_deviations: float) -> NDArray[np.bool_]:
    # For normal noise, the standard deviation is 1.48 times the median deviation.
    deviation = 1.48 * _running_median(np.abs(excess))
    return np.abs(excess) > num_deviations * np.maximum(deviation, _MIN_DEVIATION_BYTES)


def _smoothed(values: NDArray[Any]) -> Floats:
    """Each step's sum with its neighbours."""
    padded = np.pad(values.astype(float), _SMOOTHED_STEPS // 2)
    return np.convolve(padded, np.ones(_SMOOTHED_STEPS), "valid")


def _running_median(values: Floats) -> Floats:
    padded = np.pad(values, _BASELINE_STEPS // 2, "symmetric")
    # Every eighth is enough, since the median moves slowly.
    medians = np.median(sliding_window_view(padded, _BASELINE_STEPS)[::8], axis=1)
    return np.repeat(medians, 8)[: len(values)]
