"""Divides a video's thumbnails into scenes: still pictures, shots and brief events.

Every measure here is the share of the picture's cells that changed.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from mlxserve.media.pool import CancelToken
from mlxserve.media.thumbnails import (
    HEIGHT,
    WIDTH,
    Mask,
    Thumbnail,
    changed_cells,
    is_blend,
    widened,
)

# A short line of text on a slide, or a person far from a camera.
_NEW_PICTURE = 0.003
# More than a mouse pointer that jumps, or a digit of a clock.
_MOVEMENT = 0.0012
# A region that keeps changing is a clock up to the first size, and a speaker up to the second.
_CLOCK_AREA, _INSET_AREA = 0.01, 0.35
# A cut changes this many times as much as the motion around it, and at least this much colour.
_CUT_RATIO, _CUT_COLOURS = 3.0, 0.1
# Less time than this does not show that a picture is still.
_STILL_SECONDS = 0.35
# The longest gap between two still pictures that is only the way from one to the other.
_TRANSITION_SECONDS = 2.6
# A slow dissolve has up to this many thumbnails. More are of something that is being drawn.
_BLENDED_THUMBNAILS = 6
# Thumbnails further apart than this do not show whether the picture moved or was replaced.
_SPARSE_SECONDS = 1.6
# A scene is compared with this many before it, to see whether it is a return to one of them.
_REMEMBERED_SCENES = 64


@dataclass
class Scene:
    """A stretch of a video, and the time of the frame that shows it best."""

    start: float
    end: float
    time: float
    # Whether more frames of it would show more.
    is_moving: bool
    # Scenes that look the same have the same number.
    picture: int
    # It interrupts another picture, which comes back after it.
    is_event: bool = False


@dataclass
class _Run:
    """Neighbouring thumbnails that either all look alike, or all differ from the next."""

    thumbnails: list[Thumbnail]
    is_still: bool


def find_scenes(
    thumbnails: list[Thumbnail], keeps_brief_motion: bool, token: CancelToken
) -> list[Scene]:
    """Return the scenes in order, without the transitions between them.

    `keeps_brief_motion` is for a clip so short that a second of motion is what it is about.
    """
    comparer = _Comparer(thumbnails, token)
    runs = _without_transitions(_runs(thumbnails, comparer), comparer, keeps_brief_motion)
    runs = [shot for run in runs for shot in _split_at_cuts(run, comparer)]

    scenes: list[Scene] = []
    pictures: dict[int, Thumbnail] = {}
    for place, run in enumerate(runs):
        first, last = run.thumbnails[0], run.thumbnails[-1]
        best = _best_thumbnail(run, runs[place - 1] if place else None, comparer)
        recent = itertools.islice(reversed(pictures), _REMEMBERED_SCENES)
        picture = next((key for key in recent if comparer.same(pictures[key], best)), place)
        pictures.setdefault(picture, best)
        is_moving = not run.is_still or comparer.has_movement(run.thumbnails)
        scenes.append(Scene(first.time, last.until, best.time, is_moving, picture))
    for place in range(1, len(runs) - 1):
        before, after = runs[place - 1].thumbnails[-1], runs[place + 1].thumbnails[0]
        scenes[place].is_event = comparer.same(before, after)
    return scenes


class _Comparer:
    """Compares a video's thumbnails, but for the regions that change all the time."""

    def __init__(self, thumbnails: list[Thumbnail], token: CancelToken) -> None:
        self._token = token
        num_changes = np.zeros((HEIGHT, WIDTH))
        ever_changed = np.zeros((HEIGHT, WIDTH), bool)
        for first, second in itertools.pairwise(thumbnails):
            token.check()
            changed = changed_cells(first, second)
            num_changes += widened(changed, 3, 5)
            if changed.mean() <= _CLOCK_AREA:
                ever_changed |= changed
        # In a few thumbnails, any change would seem to happen all the time.
        frequency = num_changes / max(len(thumbnails) - 1, 20)
        self._clocks: Mask = np.zeros((HEIGHT, WIDTH), bool)
        ticking = widened(frequency >= 0.35, 0, 4)
        if (ticking & ever_changed).mean() <= _CLOCK_AREA and ticking.mean() <= 8 * _CLOCK_AREA:
            self._clocks = ticking
        self._restless = self._clocks
        inset = widened(frequency >= 0.7, 4, 4)
        if inset.mean() <= _INSET_AREA:
            self._restless = self._clocks | inset

    def difference(self, first: Thumbnail, second: Thumbnail) -> float:
        self._token.check()
        return float((changed_cells(first, second) & ~self._restless).mean())

    def same(self, first: Thumbnail, second: Thumbnail) -> bool:
        return self.difference(first, second) < _NEW_PICTURE

    def has_movement(self, thumbnails: list[Thumbnail]) -> bool:
        """Whether something small moves in a still picture, or the picture slowly changes."""
        if not self.same(thumbnails[0], thumbnails[-1]):
            return True
        moves = [
            (changed_cells(first, second) & ~self._clocks).mean() >= _MOVEMENT
            for first, second in itertools.pairwise(thumbnails)
        ]
        return moves.count(True) >= max(len(moves) / 3, 2)


def _runs(thumbnails: list[Thumbnail], comparer: _Comparer) -> list[_Run]:
    alike = [[thumbnails[0]]]
    for previous, thumbnail in itertools.pairwise(thumbnails):
        if comparer.same(previous, thumbnail):
            alike[-1].append(thumbnail)
        else:
            alike.append([thumbnail])
    runs: list[_Run] = []
    for group in alike:
        # With a variable frame rate, a still picture may be one frame.
        is_held = group[0].until - group[0].time > _TRANSITION_SECONDS
        is_still = is_held or group[-1].time - group[0].time >= _STILL_SECONDS
        if runs and not is_still and not runs[-1].is_still:
            runs[-1].thumbnails += group
        else:
            runs.append(_Run(group, is_still))
    return runs


def _without_transitions(
    runs: list[_Run], comparer: _Comparer, keeps_brief_motion: bool
) -> list[_Run]:
    kept = runs[:1]
    for previous, run, following in zip(runs, runs[1:], runs[2:], strict=False):
        before, after = previous.thumbnails[-1], following.thumbnails[0]
        if run.is_still or comparer.same(before, after):
            kept.append(run)
            continue
        is_brief = after.time - before.until <= _TRANSITION_SECONDS
        # The picture before may last have been looked at long ago.
        is_brief |= after.time - run.thumbnails[0].time <= _TRANSITION_SECONDS / 2
        is_mix = all(is_blend(before, middle, after) for middle in run.thumbnails)
        if is_mix and len(run.thumbnails) <= _BLENDED_THUMBNAILS:
            continue
        if keeps_brief_motion or not is_brief:
            kept.append(run)
    return kept + runs[1:][-1:]


def _split_at_cuts(run: _Run, comparer: _Comparer) -> list[_Run]:
    """Split motion where the picture jumps."""
    if run.is_still or len(run.thumbnails) == 1:
        return [run]
    pairs = list(itertools.pairwise(run.thumbnails))
    areas = [comparer.difference(*pair) for pair in pairs]
    colours = [np.abs(first.colours() - second.colours()).sum() / 2 for first, second in pairs]
    gaps = [max(second.time - first.time, 0.001) for first, second in pairs]
    shots = [_Run([run.thumbnails[0]], is_still=False)]
    for place, (first, second) in enumerate(pairs):
        is_unknown = len(pairs) < 6 and second.time - first.until > _SPARSE_SECONDS
        moves_more = _stands_out(areas, gaps, place, _NEW_PICTURE)
        if is_unknown or moves_more or _stands_out(colours, gaps, place, _CUT_COLOURS):
            shots.append(_Run([], is_still=False))
        shots[-1].thumbnails.append(second)
    return shots


def _stands_out(changes: list[float], gaps: list[float], place: int, minimum: float) -> bool:
    """Whether a change is far more than the motion around it would make in the same time."""
    nearby = [other for other in range(place - 6, place + 7) if 0 <= other < len(changes)]
    # Over a long time changes level off, so a much shorter gap says little about a long one.
    alike = [other for other in nearby if other != place and gaps[other] >= gaps[place] / 10]
    around = [changes[other] * max(gaps[place] / gaps[other], 1) for other in alike]
    if len(around) < 3:
        return False
    return bool(changes[place] > max(_CUT_RATIO * np.median(around), minimum))


def _best_thumbnail(run: _Run, previous: _Run | None, comparer: _Comparer) -> Thumbnail:
    thumbnails = run.thumbnails
    if run.is_still:
        # What was typed or drawn bit by bit is complete at the end.
        if not comparer.same(thumbnails[0], thumbnails[-1]):
            return thumbnails[-1]
        # The first may have the last of a transition in it, or be blurred by the encoder.
        has_second = len(thumbnails) > 2 and thumbnails[1].time - thumbnails[0].time <= 1
        return thumbnails[1] if previous and has_second else thumbnails[0]
    middle = thumbnails[len(thumbnails) // 2]
    if previous is None or not previous.is_still:
        return middle
    # Of those that show nearly the most of what has come, the one nearest to the middle.
    news = [comparer.difference(previous.thumbnails[-1], thumbnail) for thumbnail in thumbnails]
    enough = 0.8 * max(news)
    fullest = [thumbnail for thumbnail, new in zip(thumbnails, news, strict=True) if new >= enough]
    return min(fullest, key=lambda thumbnail: abs(thumbnail.time - middle.time))
