"""The workloads of a speech model. Their speech is made by espeak-ng."""

import asyncio
import io
import random
import time
import wave

from mlxserve.bench.espeak import spoken
from mlxserve.bench.prompts import SENTENCES
from mlxserve.bench.trial import Trial

_LONG_SECONDS, _SHORT_SECONDS = 240, 10
_SHORT_RECORDINGS = 8


async def long_recording(trial: Trial) -> None:
    """Time one recording of four minutes, whose windows share the decoder's passes."""
    await _warm_up(trial)
    recording = await asyncio.to_thread(_recording, _LONG_SECONDS, 0)
    began = time.perf_counter()
    await trial.client.transcribe(recording)
    trial.record("a recording of four minutes", "s", time.perf_counter() - began)


async def short_recordings(trial: Trial) -> None:
    """Time a short recording alone, and then several that come at once."""
    await _warm_up(trial)
    recordings = [
        await asyncio.to_thread(_recording, _SHORT_SECONDS, seed)
        for seed in range(_SHORT_RECORDINGS)
    ]
    began = time.perf_counter()
    await trial.client.transcribe(recordings[0])
    trial.record("a recording of ten seconds", "s", time.perf_counter() - began)

    began = time.perf_counter()
    await asyncio.gather(*map(trial.client.transcribe, recordings))
    trial.record(f"{_SHORT_RECORDINGS} of those at once", "s", time.perf_counter() - began)


async def _warm_up(trial: Trial) -> None:
    if trial.run == 0:
        await trial.client.transcribe(await asyncio.to_thread(_recording, 2, 0))


def _recording(seconds: int, seed: int) -> bytes:
    """A WAV file of this length, in which the sentences come in an order that the seed decides."""
    rng = random.Random(seed)
    sentences: list[str] = []
    # Each sentence lasts over two seconds.
    while len(sentences) < seconds / 2:
        sentences += rng.sample(SENTENCES, len(SENTENCES))
    speech = spoken(" ".join(sentences))
    file = io.BytesIO()
    with wave.open(io.BytesIO(speech)) as source, wave.open(file, "wb") as target:
        target.setparams(source.getparams()._replace(nframes=0))
        target.writeframes(source.readframes(seconds * source.getframerate()))
    return file.getvalue()
