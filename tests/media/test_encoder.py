"""The encoder of speech: its tempo and rate, and that it holds little back."""

import io
from typing import get_args

import numpy as np
import pytest

from mlxserve.media.encoder import AudioEncoder
from mlxserve.protocol.synthesis import SAMPLE_RATE, AudioChunk, AudioFormat


def tone(seconds, rate):
    return (9000 * np.sin(2 * np.pi * 440 * np.arange(int(seconds * rate)) / rate)).astype("<i2")


@pytest.mark.parametrize(("rate", "tempo"), [(32_000, 1), (24_000, 0.25), (32_000, 4)])
def test_tempo_and_resampling_keep_the_pitch(rate, tempo):
    encoder = AudioEncoder(file := io.BytesIO(), "pcm")
    for piece in np.array_split(tone(4, rate), 7):
        encoder.write(AudioChunk(piece.tobytes(), rate, tempo, False))
    encoder.close()
    samples = np.frombuffer(file.getvalue(), "<i2")
    seconds = len(samples) / SAMPLE_RATE
    assert seconds == pytest.approx(4 / tempo, rel=0.03)
    assert np.abs(np.fft.rfft(samples)).argmax() / seconds == pytest.approx(440, abs=3)


@pytest.mark.parametrize("audio_format", get_args(AudioFormat))
def test_much_of_the_first_chunk_is_written_at_once(audio_format):
    encoder = AudioEncoder(file := io.BytesIO(), audio_format)
    encoder.write(AudioChunk(tone(0.4, SAMPLE_RATE).tobytes(), SAMPLE_RATE, 1, False))
    early = len(file.getvalue())
    encoder.close()
    assert early > len(file.getvalue()) * 0.4
