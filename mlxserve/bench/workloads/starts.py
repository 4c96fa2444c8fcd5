"""The workloads that time a start: of the server, and of a model in a running router."""

import asyncio
import time

from mlxserve.bench.client import Client
from mlxserve.bench.prompts import words
from mlxserve.bench.trial import Trial

_DISK_WRITE_SECONDS = 2
# A router's spare worker has done its imports by then.
_SETTLING_SECONDS = 6


async def restart(trial: Trial) -> None:
    """Measure the time to first token after a launch, and with a prompt in the disk cache."""
    document = words(trial.rng, trial.plan.prompt_tokens)
    await trial.client.chat(document, 1)
    await asyncio.sleep(_DISK_WRITE_SECONDS)
    trial.server.stop()
    launched = time.perf_counter()
    trial.server.start()
    await trial.client.until_ready()
    trial.record("first token, from launch", "s", time.perf_counter() - launched)
    reply = await trial.client.chat(document, 1)
    trial.record("first token, read before a restart", "s", reply.first_token_seconds)


async def unloaded(trial: Trial) -> None:
    """Measure the time to first token of a model that a running server has yet to load."""
    if trial.contestant.router is None:
        return
    with trial.contestant.router as router:
        client = Client(router.url, None)
        async with client.http:
            await asyncio.sleep(_SETTLING_SECONDS)
            reply = await client.chat("Hello", 1)
    trial.record("first token, unloaded model", "s", reply.first_token_seconds)
