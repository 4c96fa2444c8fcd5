"""Tiny speech checkpoints, test audio, and a client for /v1/realtime."""

import base64
import contextlib
import importlib
import io
import re
import shutil
import subprocess

import av
import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

from tests.support.checkpoints import write_json

RATE = 16_000
# whisper-tiny mishears much of what espeak-ng says. It gets these right at 130 to 175 words a
# minute, in an American voice and a British one.
SENTENCE = "Please tell us what you think about this."
PARAGRAPH = (
    "Welcome to the United States of America. Today we are going to talk about computers. "
    "Please let us know if you have any questions."
)

_LAYER = {"n_layers": 1, "n_heads": 2, "n_kv_heads": 2, "head_dim": 16, "hidden_dim": 32}
VOXTRAL = {
    "model_type": "voxtral_realtime",
    "encoder_args": _LAYER | {"dim": 32, "sliding_window": 160},
    # The library fixes this width.
    "decoder": _LAYER | {"dim": 3072, "sliding_window": 100, "vocab_size": 128},
}
PARAKEET = {
    "target": "nemo.collections.asr.models.ctc_bpe_models.EncDecCTCModelBPE",
    "preprocessor": {
        "sample_rate": RATE,
        "normalize": "per_feature",
        "window_size": 0.025,
        "window_stride": 0.01,
        "window": "hann",
        "features": 16,
        "n_fft": 512,
        "dither": 0.0,
    },
    "encoder": {
        "feat_in": 16,
        "n_layers": 1,
        "d_model": 32,
        "n_heads": 2,
        "ff_expansion_factor": 1,
        "subsampling_factor": 8,
        "self_attention_model": "rel_pos",
        "subsampling": "dw_striding",
        "conv_kernel_size": 3,
        "subsampling_conv_channels": 8,
        "pos_emb_max_len": 500,
    },
    "decoder": {
        "feat_in": 32,
        "num_classes": 8,
        "vocabulary": [*"abcd", *("▁" + letter for letter in "efgh")],
    },
    "decoding": {"greedy": None},
}


def build_all(folder):
    _save(folder / "parakeet", "parakeet", PARAKEET)
    _save(folder / "voxtral", "voxtral_realtime", VOXTRAL)
    words = [
        {"token_bytes": base64.b64encode(f" w{index}".encode()).decode()} for index in range(88)
    ]
    write_json(
        folder / "voxtral" / "tekken.json", vocab=words, config={"default_num_special_tokens": 40}
    )


def _save(folder, family, config):
    mx.random.seed(0)
    module = importlib.import_module(f"mlx_audio.stt.models.{family}")
    model = module.Model(module.ModelConfig.from_dict(config))
    # Larger weights, so that the transcript depends on the audio.
    weights = {
        name: weight * 4 if weight.ndim > 1 and name.startswith("encoder") else weight
        for name, weight in tree_flatten(model.parameters())
    }
    folder.mkdir()
    write_json(folder / "config.json", **config)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)


def chirps(seconds, seed=0):
    """Samples of a tone that jumps to a random pitch every tenth of a second."""
    pitches = np.random.default_rng(seed).uniform(100, 4000, round(seconds * 10))
    return (np.sin(np.cumsum(np.repeat(pitches, RATE // 10)) * 2 * np.pi / RATE) * 12000).astype(
        "<i2"
    )


def spoken(text, rate=RATE, voice="en-us"):
    """The samples of a synthetic voice saying the text. Skips the test without espeak-ng."""
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng to make speech: install it with brew or apt")
    command = ["espeak-ng", "-v", voice, "-s", "150", "--stdout", text]
    wav = subprocess.run(command, capture_output=True, check=True).stdout
    return samples_of(io.BytesIO(wav), rate)


def samples_of(path, rate=RATE):
    """A file's audio, as 16-bit mono samples."""
    with av.open(path) as container:
        resampler = av.AudioResampler("s16", "mono", rate)
        frames = [
            resampled
            for frame in (*container.decode(audio=0), None)
            for resampled in resampler.resample(frame)
        ]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def recording(
    samples, format="wav", codec="pcm_s16le", rate=RATE, channels=(1,), options=None, **muxer
):
    """Encode 16 kHz samples as a file. `channels` gives each channel's gain."""
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(channels)]
    planes = (np.array(channels)[:, None] * samples).astype("<i2")
    frame = av.AudioFrame.from_ndarray(planes, format="s16p", layout=layout)
    frame.sample_rate, frame.pts = RATE, 0
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=format, container_options=muxer) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout, options=options or {})
        container.mux([*stream.encode(frame), *stream.encode()])
    return buffer.getvalue()


def with_tracks(*tracks, format="matroska", codec="flac"):
    """A file of audio tracks. Each is its samples, its language's tag or None, and its start."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=format) as container:
        streams = [container.add_stream(codec, rate=RATE, layout="mono") for _ in tracks]
        for stream, (_, language, _) in zip(streams, tracks, strict=True):
            stream.metadata["language"] = language or "und"
        for stream, (samples, _, start) in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
            frame.sample_rate, frame.pts = RATE, start * RATE
            container.mux([*stream.encode(frame), *stream.encode()])
    return buffer.getvalue()


def plain(text):
    """The words of a text, in lower case and without punctuation."""
    return " ".join(re.findall(r"\w+", text.lower()))


@contextlib.contextmanager
def connect(server, model=None, rate=RATE, **query):
    """Open a realtime session, and set its sample rate unless `rate` is None."""
    with server.client.realtime.connect(
        extra_query=query, **{"model": model} if model else {}
    ) as connection:
        socket = RealtimeClient(connection)
        assert socket.next()["type"] == "session.created"
        if rate:
            socket.update(format={"type": "audio/pcm", "rate": rate})
            socket.until("session.updated")
        yield socket


class RealtimeClient:
    """A realtime transcription session. `events` holds all that it has received."""

    def __init__(self, connection):
        self.link = connection
        self.events = []

    def update(self, **settings):
        self.link.session.update(session={"type": "transcription", "audio": {"input": settings}})

    def append(self, samples, size=4801):
        data = samples if isinstance(samples, bytes) else samples.tobytes()
        for start in range(0, len(data), size):
            self.link.input_audio_buffer.append(
                audio=base64.b64encode(data[start : start + size]).decode()
            )

    def commit(self, **fields):
        self.link.send({"type": "input_audio_buffer.commit", **fields})

    def next(self):
        self.events.append(self.link.recv().to_dict(warnings=False))
        return self.events[-1]

    def until(self, ending):
        """Read up to the next event whose type ends this way. An error event fails the test."""
        while not (event := self.next())["type"].endswith(ending):
            assert event["type"] != "error", event
        return event

    def finish(self):
        """Send a final commit, read to the socket's end, and return the checked transcripts."""
        self.commit(final=True)
        self.events += [event.to_dict(warnings=False) for event in self.link]
        completed = self.of("completed")
        for item in completed:
            deltas = [
                event["delta"] for event in self.of("delta") if event["item_id"] == item["item_id"]
            ]
            assert "".join(deltas) == item["transcript"]
        assert len({item["item_id"] for item in completed}) == len(completed)
        assert len({event["event_id"] for event in self.events}) == len(self.events)
        return [item["transcript"] for item in completed]

    def of(self, ending):
        """The events so far whose type ends this way."""
        return [event for event in self.events if event["type"].endswith(ending)]
