"""Telling speakers apart by their channels, as recorders and calls really mix them."""

import functools

import numpy as np
import pytest

from mlxserve.media.pool import CancelToken
from mlxserve.media.speakers import separate
from tests.support.speech import RATE, SENTENCE, chirps, spoken

SECONDS = 16


@functools.cache
def voice(name, *starts):
    """A track in which a voice says a sentence of about 2.5 s at each of these times."""
    track, sentence = np.zeros(SECONDS * RATE), spoken(SENTENCE, voice=name)
    for start in starts:
        track[start * RATE :][: len(sentence)] = sentence / 2
    return track


def ann():
    return voice("en-us+f3", 0, 8)


def bob():
    # His second turn begins in the middle of hers.
    return voice("en-gb", 4, 9)


def in_a_room(samples, gain, seed=0):
    """A voice as another's microphone hears it: late, and with a tail of 0.2 s."""
    response = np.random.default_rng(seed).normal(size=RATE // 5) * np.geomspace(1, 0.01, RATE // 5)
    response[:80] = 0
    size = 2 * len(samples)
    heard = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(response, size))[: len(samples)]
    return heard * gain * samples.std() / heard.std()


def hiss(level, seed=0):
    return np.random.default_rng(seed).normal(0, level, SECONDS * RATE)


def turns_of(*channels):
    separation = separate([channel.astype("<i2") for channel in channels], CancelToken())
    return [(turn.speaker, round(turn.heard_first / RATE)) for turn in separation.turns]


@pytest.mark.parametrize(
    ("channels", "first", "second"),
    [
        (lambda: (ann(), bob()), 0, 1),
        (lambda: (bob() + hiss(30), ann() + hiss(30, 1)), 1, 0),
        (lambda: (ann() + in_a_room(bob(), 0.15), bob() + in_a_room(ann(), 0.15, 1)), 0, 1),
        (lambda: ((ann() + bob() * 0.1) / 20, bob() + ann() * 0.1), 0, 1),
        (lambda: (ann() + np.roll(bob(), RATE // 6) * 0.2, bob()), 0, 1),
        (lambda: (ann(), bob() + ann() * 0.05 * (np.arange(SECONDS * RATE) > RATE)), 0, 1),
        (lambda: (ann() + bob(), ann(), bob()), 0, 1),
        (lambda: (ann(), ann(), bob(), -bob() / 2), 0, 1),
        (lambda: (ann(), hiss(3), bob()), 0, 2),
    ],
    ids=[
        "a call",
        "noisy lines",
        "microphones in one room",
        "a quiet microphone",
        "a line's echo",
        "a codec's crosstalk, which comes and goes",
        "a mix beside its sources",
        "two stereo tracks",
        "an empty seat",
    ],
)
def test_each_persons_turns_are_found_once(channels, first, second):
    assert turns_of(*channels()) == [(first, 0), (second, 4), (first, 8), (second, 9)]


@pytest.mark.parametrize(
    "channels",
    [
        lambda: (ann() + bob(), ann() + bob()),
        lambda: (ann() + bob(), -(ann() + bob()) / 10 + hiss(20)),
        lambda: (ann() + bob(), hiss(0)),
        lambda: (ann() + bob(), hiss(200)),
        lambda: (ann() + bob(), chirps(SECONDS) * (np.arange(SECONDS * RATE) % RATE < RATE / 2)),
        lambda: (
            in_a_room(ann(), 1) + in_a_room(bob(), 0.7, 1),
            in_a_room(ann(), 0.7, 2) + in_a_room(bob(), 1, 3),
        ),
        lambda: (ann()[:99], bob()[:99]),
        lambda: (hiss(0), hiss(0)),
    ],
    ids=[
        "mono twice",
        "a faint inverted copy",
        "a silent channel",
        "a noisy channel",
        "a channel of music",
        "a stereo microphone",
        "a moment",
        "silence",
    ],
)
def test_other_channels_are_not_taken_for_people(channels):
    assert turns_of(*channels()) == []


def test_bleed_is_silenced_and_a_persons_own_speech_is_not():
    left, right = (ann() + bob() * 0.1).astype("<i2"), (bob() + ann() * 0.1).astype("<i2")
    before = left.copy()
    separate([left, right], CancelToken())
    assert before[4 * RATE : 7 * RATE].any() and not left[4 * RATE : 7 * RATE].any()
    is_speaking = np.abs(ann()) > 100
    assert np.array_equal(left[is_speaking], before[is_speaking])
