"""The workload of an embedding model."""

import time

from mlxserve.bench.prompts import words
from mlxserve.bench.trial import Trial

_SENTENCES = 256


async def sentences(trial: Trial) -> None:
    """Measure throughput in one request, and with a request for each sentence."""
    texts = [words(trial.rng, trial.rng.randint(5, 20)) + "." for _ in range(_SENTENCES)]
    if trial.run == 0:
        await trial.client.embed(texts)

    began = time.perf_counter()
    await trial.client.embed(texts)
    rate = _SENTENCES / (time.perf_counter() - began)
    trial.record("embedding in one request", "sentences/s", rate)

    began = time.perf_counter()
    for text in texts:
        await trial.client.embed([text])
    rate = _SENTENCES / (time.perf_counter() - began)
    trial.record("embedding one by one", "sentences/s", rate)
