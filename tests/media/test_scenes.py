"""Choosing a video's frames by its scenes."""

import functools
import io
import itertools

import pytest
from PIL import Image, ImageDraw

from mlxserve.media import scan, video
from mlxserve.media.pixels import Bounds
from mlxserve.media.pool import Cancelled, CancelToken
from mlxserve.media.timeline import Sampling
from tests.media.test_video import CountingToken
from tests.support.footage import ENCODINGS, KINDS, SECONDS, footage
from tests.support.media import clip, noise

footage = functools.cache(footage)


def choose(content, max_frames=16, by_scene=True, token=None, **span):
    file = io.BytesIO(content)
    plan = video.plan(file, Sampling(by_scene, max_frames, **span), Bounds(2**12), CancelToken())
    return video.decode(file, plan, token or CancelToken())


def held(*pictures):
    """A clip that holds each of these (seed, seconds) in turn."""
    return clip([noise(seed) for seed, seconds in pictures for _ in range(2 * seconds)])


@pytest.fixture(params=["every step", "key frames and hints"])
def search(request, monkeypatch):
    """The second way is that of a long 1080p clip, which is too much work to decode whole."""
    if request.param == "key frames and hints":
        whole = scan.scan

        def sparingly(track, index, token):
            # Hints may then reach three fifths of the frames, as in ten minutes of a screen.
            allowed = 0.3 * scan.work_of(track, index).sum()
            monkeypatch.setattr(scan, "work_allowed", lambda _: allowed)
            return whole(track, index, token)

        monkeypatch.setattr(video, "scan", sparingly)
    return request.param


def test_the_scored_clips(search):
    missed, num_events, slide_frames, screen_frames = [], 0, [], []
    for kind, number in itertools.product(KINDS, range(len(ENCODINGS))):
        made = footage(kind, number)
        times = list(choose(made.content).frames)
        num_events += len(made.events)
        for start, end in made.events:
            if not any(start <= time < end for time in times):
                missed.append((kind, number, start))
        if kind == "slides":
            slide_frames.append(len(times))
        elif kind == "screen":
            screen_frames.append(len(times))
        elif kind == "motion" and search != "every step":
            gaps = [later - earlier for earlier, later in itertools.pairwise([0, *times, SECONDS])]
            # With few thumbnails, motion may be split into shots, and is only roughly even.
            assert len(times) >= 15 and max(gaps) < 3 * SECONDS / 16, (number, times)
        elif kind == "motion":
            assert times == list(choose(made.content, by_scene=False).frames), number
    print(f"{search}: missed {missed} of {num_events}, {slide_frames=}, {screen_frames=}")
    assert len(missed) <= 0.05 * num_events, missed
    assert max(slide_frames) <= 6
    # The page, two dialogs and the page again. The clock and the cursor get none.
    assert max(screen_frames) <= 4


def test_a_picture_that_returns_is_shown_again_only_at_the_end():
    chosen = choose(held((0, 9), (1, 4), (0, 9), (2, 4), (1, 5), (0, 9)))
    assert list(chosen.frames) == [0, 9.5, 22.5, 31.5]
    assert (chosen.num_scenes, chosen.notices("it")) == (3, [])


def test_among_too_many_scenes_a_brief_event_is_kept_and_the_rest_are_counted():
    deck = [(seed, 6) for seed in range(20)]
    chosen = choose(held(*deck[:7], (99, 3), *deck[6:]), max_frames=4)
    assert len(chosen.frames) == 4
    assert chosen.scene_times[:2] == [0, 42.5]
    assert "all but 4 of the 21 distinct scenes" in chosen.notices("it")[0]


def test_a_dissolve_is_never_shown():
    first, second = noise(0), noise(1)
    dissolve = [Image.blend(first, second, step / 4) for step in (1, 2, 3)]
    assert list(choose(clip([first] * 20 + dissolve + [second] * 20)).frames) == [0, 12]


def test_a_short_clip_keeps_the_second_in_which_something_moves():
    def ball(x):
        image = Image.new("RGB", (128, 72), "white")
        ImageDraw.Draw(image).ellipse((x, 30, x + 12, 42), "red")
        return image

    times = choose(clip([ball(x) for x in (0, 0, 0, 35, 70, 105, 105, 105)])).frames
    assert len(times) == 3
    assert list(times)[1] in (1.5, 2)


def test_a_still_picture_may_be_one_long_frame():
    content = clip([noise(seed) for seed in range(4)], 10, "libx264", times=[0, 30, 33.5, 90])
    assert list(choose(content).frames) == [0, 30, 33.5, 90]


def test_a_span_has_only_its_own_scenes():
    chosen = choose(held((0, 10), (1, 10), (2, 10), (3, 10)), start=15, end=28)
    assert list(chosen.frames) == [15, 20.5]


def test_a_recording_that_begins_in_mid_stream():
    content = clip([noise(index // 30) for index in range(90)], 10, "libx264", "mpegts")
    cut = len(content) // 188 // 10 * 188
    assert choose(content[cut:]).num_scenes == 3


@pytest.mark.parametrize("cancel_at", [150, 260])
def test_cancellation_stops_the_search_within_a_frame(cancel_at):
    token = CountingToken(cancel_at)
    with pytest.raises(Cancelled):
        choose(held((0, 25), (1, 25)), token=token)
    assert token.checks == cancel_at
