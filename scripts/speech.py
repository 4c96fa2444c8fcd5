"""Measure transcription: beside mlx-audio's own `generate`, after a commit, and in memory.

uv run scripts/speech.py FILE [-m MODEL]

FILE is a recording of speech, shorter than 30 seconds. MODEL is a Whisper.
"""

import argparse
import base64
import contextlib
import io
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import av
import httpx
import numpy as np
import psutil
from responsiveness import COMMAND, peak_megabytes, timed
from websockets.sync.client import ClientConnection, connect

from mlxserve.bench.process import free_port, launch
from mlxserve.bench.report import machine
from mlxserve.cli.resolve import resolve_model
from mlxserve.media.audio import AudioReader
from mlxserve.media.pool import CancelToken
from mlxserve.protocol.transcription import RATE
from mlxserve.settings.declared import Settings
from mlxserve.worker.device import load_fast_blas


def read(path: Path) -> np.ndarray:
    with path.open("rb") as file, contextlib.closing(AudioReader(file, 0, None)) as reader:
        reader.fill(30 * RATE, CancelToken())
        return np.frombuffer(reader.finish()[0], "<i2")


def encoded(samples: np.ndarray, format: str, codec: str, rate: int = RATE) -> bytes:
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=format) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        stream.bit_rate = 128_000
        frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
        frame.sample_rate = RATE
        container.mux([*stream.encode(frame), *stream.encode()])
    return buffer.getvalue()


def mlx_audio_generate(folder: Path) -> Callable[[np.ndarray], object]:
    """mlx-audio's own transcription loop, with the dtype and BLAS that our worker uses."""
    load_fast_blas()
    import mlx.core as mx
    from mlx_audio.stt.models.whisper.whisper import Model, ModelDimensions

    on_cpu = mx.default_device() == mx.cpu
    dims = ModelDimensions.from_dict(json.loads((folder / "config.json").read_text()))
    model = Model(dims, mx.float32 if on_cpu else mx.float16)
    weights = model.sanitize(mx.load(str(folder / "model.safetensors")))
    model.load_weights(list(weights.items()), strict=False)
    Model.post_load_hook(model, folder)
    # With the language given and no retries at other temperatures, it is at its quickest.
    options = {"language": "en", "temperature": 0.0, "fp16": not on_cpu}
    return lambda samples: model.generate(samples.astype(np.float32) / 32768, **options)


def after_commit(socket: ClientConnection, samples: np.ndarray) -> float:
    """Milliseconds from a commit to its transcript.

    Audio is sent in real time, so that the commit finds a partial transcription in progress.
    """
    for start in range(0, len(samples), RATE // 10):
        time.sleep(0.1)
        audio = base64.b64encode(samples[start : start + RATE // 10].tobytes()).decode()
        socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": audio}))

    def commit() -> None:
        socket.send(json.dumps({"type": "input_audio_buffer.commit"}))
        while not json.loads(socket.recv())["type"].endswith(".completed"):
            pass

    return timed(commit)


def compare(title: str, repeats: int, **runs: Callable[[], float]) -> None:
    """Print each run's median time. The runs alternate, so a machine's drift favours neither."""
    rounds = [[run() / 1000 for run in runs.values()] for _ in range(repeats)]
    columns = list(zip(*rounds, strict=True))
    shown = [
        f"{name} {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
        for name, seconds in zip(runs, columns, strict=True)
    ]
    ratio = statistics.median(columns[0]) / statistics.median(columns[1])
    print(f"{title}: {', '.join(shown)}, ratio {ratio:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("-m", "--model", default="openai/whisper-tiny")
    parser.add_argument("--repeats", type=int, default=5, metavar="N")
    arguments = parser.parse_args()
    entry, port = resolve_model(Settings(model=arguments.model)), free_port()
    short, generate = read(arguments.file), mlx_audio_generate(entry.path)
    command = [COMMAND, "serve", "-m", str(entry.path), "--port", str(port)]
    settings = {"MLXSERVE_CONFIG": os.devnull, "MLXSERVE_REALTIME_SAMPLE_RATE": str(RATE)}
    route = f"http://127.0.0.1:{port}/v1/audio/transcriptions"
    print(f"{entry.id}\n{machine()}")

    with launch(command, port, settings) as pid, httpx.Client(timeout=600, trust_env=False) as http:

        def ours(samples: np.ndarray) -> float:
            form = {
                "files": {"file": encoded(samples, "wav", "pcm_s16le")},
                "data": {"language": "en"},
            }
            return timed(lambda: http.post(route, **form).raise_for_status())

        ours(short), generate(short)
        for sound in (short, np.resize(short, 120 * RATE)):
            compare(
                f"a file of {len(sound) / RATE:.0f} s",
                arguments.repeats if sound is short else 3,
                mlxserve=lambda sound=sound: ours(sound),
                generate=lambda sound=sound: timed(lambda: generate(sound)),
            )
        with connect(f"ws://127.0.0.1:{port}/v1/realtime", proxy=None) as socket:
            english = {"audio": {"input": {"transcription": {"language": "en"}}}}
            socket.send(json.dumps({"type": "session.update", "session": english}))
            compare(
                "from a commit",
                arguments.repeats,
                completed=lambda: after_commit(socket, short),
                one_pass=lambda: ours(short),
            )

        # An MP3 is a run of frames, so a minute can be encoded once and repeated.
        hour = io.BytesIO(encoded(np.resize(short, 60 * RATE), "mp3", "libmp3lame", 44100) * 60)
        form = {"files": {"file": hour}, "data": {"stream": "true"}}
        with (
            peak_megabytes(psutil.Process(pid)) as sizes,
            http.stream("POST", route, **form) as reply,
        ):
            next(line for line in reply.raise_for_status().iter_lines() if "delta" in line)
        print(f"an hour of MP3 ({hour.tell() / 2**20:.0f} MB): front's peak {max(sizes):.0f} MB")


if __name__ == "__main__":
    main()
