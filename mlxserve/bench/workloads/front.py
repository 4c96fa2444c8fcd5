"""The workloads that show whether the server stays responsive, and its memory flat."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Iterator

import psutil

from mlxserve.bench.client import Client
from mlxserve.bench.prompts import words
from mlxserve.bench.trial import Trial

_POLL_SECONDS = 0.02
_ABANDONED_PROMPTS = 20
_LARGE_BYTES = 177 * 2**20
_SLICE_BYTES = 2**16
_REQUESTS_IN_A_RUN = 4000
_CLIENTS = 8
# Each route, with its way to ask for two tokens.
_DIALECTS = (
    ("/v1/chat/completions", {"max_tokens": 2}),
    ("/v1/messages", {"max_tokens": 2}),
    ("/api/chat", {"stream": False, "options": {"num_predict": 2}}),
)


async def responsiveness(trial: Trial) -> None:
    """Measure what a prefill, and one client's excess, cost the other clients."""
    client = trial.client
    prefill = client.chat(words(trial.rng, trial.plan.prompt_tokens), 1)
    trial.record("slowest /health, a prefill", "ms", await _slowest_health(client, prefill))
    for name, path, body in _large_bodies(trial):
        slowest = await _slowest_health(client, _post(client, path, body))
        trial.record(f"slowest /health, {name}", "ms", slowest)

    reply = await client.complete("Hello", 1)
    trial.record("a short reply", "ms", 1000 * reply.first_token_seconds)
    await _abandon_prompts(trial)
    reply = await client.complete("Hello", 1)
    name = f"a short reply, after {_ABANDONED_PROMPTS} abandoned prompts"
    trial.record(name, "ms", 1000 * reply.first_token_seconds)


async def endurance(trial: Trial) -> None:
    """Measure resident memory after each run of many short requests, in three dialects."""
    numbers = iter(range(_REQUESTS_IN_A_RUN))

    async def send_requests() -> None:
        for number in numbers:
            path, limit = _DIALECTS[number % len(_DIALECTS)]
            messages = [{"role": "user", "content": f"Question {trial.run}.{number}"}]
            await trial.client.post(path, {"messages": messages, **limit})

    await asyncio.gather(*(send_requests() for _ in range(_CLIENTS)))
    front = psutil.Process(trial.server.pid)
    worker_bytes = sum(child.memory_info().rss for child in front.children(recursive=True))
    after = f"after {(trial.run + 1) * _REQUESTS_IN_A_RUN} requests"
    trial.record(f"front's memory {after}", "MB", front.memory_info().rss / 2**20)
    trial.record(f"workers' memory {after}", "MB", worker_bytes / 2**20)


def _large_bodies(trial: Trial) -> Iterator[tuple[str, str, bytes]]:
    """Yield the name, route and content of bodies that the server has to refuse."""

    def encode(**fields: object) -> bytes:
        return json.dumps(trial.client.named | fields).encode()

    chat = "/v1/chat/completions"
    message = {"role": "user", "content": "a"}
    yield "1.5 million messages", chat, encode(messages=[message] * 1_500_000)
    yield "2.4 million token ids", "/v1/completions", encode(prompt=[123] * 2_400_000)
    data = "A" * _LARGE_BYTES
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    yield "a data URI of 177 MB", chat, encode(messages=[message | {"content": [part]}])
    yield "a text of 177 MB", chat, encode(messages=[message | {"content": data}])


async def _post(client: Client, path: str, body: bytes) -> None:
    # In slices: given a large body whole, httpx copies it over and over.
    async def slices() -> AsyncIterator[bytes]:
        for start in range(0, len(body), _SLICE_BYTES):
            yield body[start : start + _SLICE_BYTES]
            await asyncio.sleep(0)

    await client.http.post(path, content=slices(), headers={"content-length": str(len(body))})


async def _slowest_health(client: Client, request: Awaitable[object]) -> float:
    """Return the longest that /health took while the request was in progress, in milliseconds."""
    work = asyncio.ensure_future(request)
    slowest = 0.0
    while not work.done():
        began = time.perf_counter()
        await client.http.get("/health")
        slowest = max(slowest, time.perf_counter() - began)
        await asyncio.sleep(_POLL_SECONDS)
    await work
    return 1000 * slowest


async def _abandon_prompts(trial: Trial) -> None:
    """Send prompts of 2 MB, and leave after a second."""
    filler = "river " * 350_000
    requests = [
        asyncio.create_task(trial.client.complete(f"{number} {filler}", 1))
        for number in range(_ABANDONED_PROMPTS)
    ]
    await asyncio.wait(requests, timeout=1)
    for request in requests:
        request.cancel()
    await asyncio.gather(*requests, return_exceptions=True)
