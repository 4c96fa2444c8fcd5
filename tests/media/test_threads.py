"""Converting sound starts no thread, since one would stay until garbage is collected."""

import io

import av
import psutil

from mlxserve.media.audio import Resampler
from mlxserve.media.encoder import AudioEncoder
from mlxserve.protocol.synthesis import AudioChunk

COUNT = 20


def resample():
    frame = av.AudioFrame("s16", "mono", 4410, align=1)
    frame.planes[0].update(bytes(8820))
    frame.sample_rate = 44100
    resampler = Resampler()
    assert resampler.convert(frame)
    return resampler


def encode():
    encoder = AudioEncoder(io.BytesIO(), "wav")
    encoder.write(AudioChunk(pcm=bytes(8820), sample_rate=44100, tempo=1, is_last=True))
    encoder.close()
    return encoder


def test_resamplers_and_encoders_hold_no_threads():
    for convert in (resample, encode):
        before = psutil.Process().num_threads()
        held = [convert() for _ in range(COUNT)]
        assert psutil.Process().num_threads() - before < len(held), convert.__name__
