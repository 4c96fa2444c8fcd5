"""Time text to speech, through the server and through mlx-audio's own `generate`.

uv run scripts/synthesis.py MODEL... [--repeats N] [--format mp3]

Both speak the same ten sentences with the model's default voice, by turns, after a run to warm up.
The library runs in this process, in float32 on a CPU as the server does, and encodes nothing. The
two sample different sounds, so the time for each second of sound is the one to compare.
"""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import av
import httpx

from mlxserve.bench import servers
from mlxserve.cli.resolve import resolve_model
from mlxserve.cli.terminal import print_table
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.voices import DEFAULT_VOICE, read_voices
from mlxserve.settings.declared import Settings
from mlxserve.worker.device import load_fast_blas

TEXT = (
    "The harbour was quiet before dawn. A single boat crossed the bay. Its engine echoed off the "
    "cliffs. Two gulls followed it out. The baker opened her shutters. Warm air spilled into the "
    "street. A child ran past with a kite. The church clock struck six. Somebody laughed on the "
    "pier. Then the whole town woke."
)
# The seconds to the first sound, the seconds in all, and the seconds of sound.
Timing = tuple[float, float, float]


def time_server(client: httpx.Client, audio_format: str) -> Timing:
    body = {"input": TEXT, "response_format": audio_format, "seed": 0}
    began = time.perf_counter()
    with client.stream("POST", "/v1/audio/speech", json=body) as response:
        if response.is_error:
            raise SystemExit(json.loads(response.read())["error"]["message"])
        arrivals = [(time.perf_counter(), piece) for piece in response.iter_bytes()]
    times, pieces = zip(*arrivals, strict=True)
    with av.open(io.BytesIO(b"".join(pieces))) as container:
        sound = sum(frame.samples / frame.rate for frame in container.decode(audio=0))
    return times[0] - began, times[-1] - began, sound


def library(entry: Entry) -> Callable[[bool], Timing]:
    """Load the model in this process, and return a function that times it, streamed or not."""
    import mlx.core as mx
    from mlx_audio.tts.utils import load_model

    model = load_model(entry.path, model_type=entry.checkpoint.family, model_name_parts=[""])
    if mx.default_device() == mx.cpu:
        # Qwen3-TTS's codec is compiled, which hides it from a cast. It is stored in float32.
        getattr(model, "talker", model).set_dtype(mx.float32)
    voice = read_voices(entry.path).default
    options = {} if voice == DEFAULT_VOICE else {"voice": voice}
    if entry.checkpoint.family == "qwen3_tts":
        # A tiny one speaks until its limit, which the server applies to each of the ten sentences.
        options["max_tokens"] = 10 * (model.generate_config or {}).get("max_new_tokens", 2048)

    def run(stream: bool) -> Timing:
        mx.random.seed(0)
        began, times, samples = time.perf_counter(), [], 0
        for result in model.generate(TEXT, **options, **({"stream": True} if stream else {})):
            mx.eval(result.audio)
            times.append(time.perf_counter() - began)
            samples += result.audio.size
        return times[0], times[-1], samples / model.sample_rate

    return run


def compare(name: str, repeats: int, audio_format: str) -> Iterator[list[str]]:
    """Yield a row of medians for each way to speak."""
    entry = resolve_model(Settings(model=name))
    with (
        tempfile.TemporaryDirectory() as scratch,
        servers.ours(["-m", str(entry.path), "--log-level=error"], Path(scratch)) as server,
        httpx.Client(base_url=server.url, timeout=None, trust_env=False) as client,
        contextlib.redirect_stdout(None),
    ):
        generate = library(entry)
        ways = {
            f"mlxserve, {audio_format}": lambda: time_server(client, audio_format),
            "generate": lambda: generate(False),
            "generate, stream=True": lambda: generate(True),
        }
        _, *rounds = ([run() for run in ways.values()] for _ in range(1 + repeats))
    for way, timings in zip(ways, zip(*rounds, strict=True), strict=True):
        first, whole, sound = map(statistics.median, zip(*timings, strict=True))
        figures = f"{first:.3f} s", f"{whole:.3f} s", f"{first / whole:.1%}", f"{sound:.1f} s"
        yield [entry.id, way, *figures, f"{1000 * whole / sound:.1f} ms"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--format", choices=("wav", "mp3", "opus", "aac", "flac"), default="wav")
    arguments = parser.parse_args()
    load_fast_blas()
    table = [["MODEL", "THROUGH", "FIRST SOUND", "WHOLE", "SHARE", "SOUND", "PER SECOND OF SOUND"]]
    for name in arguments.models:
        table += compare(name, arguments.repeats, arguments.format)
    print_table(table)


if __name__ == "__main__":
    main()
