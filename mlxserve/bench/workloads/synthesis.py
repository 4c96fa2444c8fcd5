"""The workloads of a text-to-speech model.

Each way of speaking samples a different sound, so their times are for each second of sound.
"""

import asyncio
import sys

from mlxserve.bench.prompts import SENTENCES
from mlxserve.bench.trial import Trial
from mlxserve.protocol.errors import ServeError

_TEXT = " ".join(SENTENCES)


async def ten_sentences(trial: Trial) -> None:
    """Time the first sound, and the whole."""
    if trial.run == 0:
        await trial.client.speak(_TEXT)
    timing = await trial.client.speak(_TEXT)
    trial.record("first sound", "s", timing.first_sound_seconds)
    trial.record("a second of sound", "ms", 1000 * timing.seconds / timing.sound_seconds)


async def in_the_library(trial: Trial) -> None:
    """Time the same text through mlx-audio's own `generate`, in a process of its own."""
    module = "mlxserve.worker.jobs.library_speech"
    arguments = [trial.client.named["model"], _TEXT, str(len(SENTENCES))]
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", module, *arguments, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await process.communicate()
    if process.returncode:
        raise ServeError("mlx-audio's `generate` failed on this model")
    seconds_per_second = float(output.split()[-1])
    trial.record("a second of sound from mlx-audio", "ms", 1000 * seconds_per_second)
