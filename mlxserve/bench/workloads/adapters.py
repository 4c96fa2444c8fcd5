"""The workload of LoRA adapters: what serving several costs, against their base model alone."""

import asyncio
import contextlib
import statistics
import uuid
from collections.abc import Iterable

import psutil

from mlxserve.bench.client import Client, tokens_per_second
from mlxserve.bench.prompts import story
from mlxserve.bench.trial import Trial
from mlxserve.protocol.errors import ServeError

# A worker returns its freed buffers to the system once it has been idle for a second.
_IDLE_SECONDS = 2.0


async def across_adapters(trial: Trial) -> None:
    """Measure the memory and the speed of a model with all of its adapters, and without."""
    clients = [Client(trial.client.url, name) for name in await _base_and_adapters(trial.client)]
    async with contextlib.AsyncExitStack() as stack:
        for client in clients:
            await stack.enter_async_context(client.http)
        await _compare_memory(trial, clients)
        await _compare_speed(trial, clients)


async def _base_and_adapters(client: Client) -> list[str]:
    """The names of a model and of its adapters, which mlxserve lists as MODEL:ADAPTER."""
    names = [model["id"] for model in (await client.get("/v1/models"))["data"]]
    for base in [client.model] if client.model in names else names:
        adapters = [name for name in names if name.startswith(f"{base}:")]
        if base and adapters:
            return [base, *adapters]
    raise ServeError("the `adapters` workload needs a model with adapters: give each as --adapter")


async def _compare_memory(trial: Trial, clients: list[Client]) -> None:
    """Load the base afresh, and then its adapters. Replies are short, so caches hold little."""
    for client in clients:
        await client.post("/models/unload", {})
    await clients[0].chat("Hello", 2)
    alone = await _worker_memory(trial, clients)
    await asyncio.gather(*(client.chat("Hello", 2) for client in clients))
    together = await _worker_memory(trial, clients)
    for kind, size in alone.items():
        trial.record(f"{kind} of the base", "MB", size / 2**20)
        trial.record(f"{kind} with adapters", "MB", together[kind] / 2**20)
        trial.record(f"{kind} with adapters, against the base's", "%", 100 * together[kind] / size)


async def _worker_memory(trial: Trial, clients: list[Client]) -> dict[str, int]:
    """What these models' workers hold, each worker counted once."""
    names = {client.model for client in clients}
    models = (await trial.client.get("/v1/models"))["data"]
    loaded = [model["worker"] for model in models if model["id"] in names and "worker" in model]
    workers = {worker["pid"]: worker for worker in loaded}
    # On a Mac, resident memory can leave out the GPU's buffers.
    sizes = [each["weight_bytes"] + each.get("adapter_bytes", 0) for each in workers.values()]
    memory = {"weights": sum(sizes)}
    # Otherwise the server may be on another machine.
    if trial.contestant.pid():
        # This includes the KV buffers that the last requests freed, which grow with their number.
        memory["resident memory"] = _resident_bytes(workers)
        await asyncio.sleep(_IDLE_SECONDS)
        memory["idle resident memory"] = _resident_bytes(workers)
    return memory


def _resident_bytes(pids: Iterable[int]) -> int:
    return sum(psutil.Process(pid).memory_info().rss for pid in pids)


async def _compare_speed(trial: Trial, clients: list[Client]) -> None:
    """Run a stream on the base and one on each adapter, against as many on the base."""
    teams = {"the base": [clients[0]] * len(clients), "the base and its adapters": clients}
    rates: dict[str, list[float]] = {label: [] for label in teams}
    prompts = [story(trial.rng) for _ in clients]
    # In both orders, so that a drift in speed favours neither.
    for label in [*teams, *reversed(teams)]:
        # No turn is to be drafted from an earlier one.
        salt = uuid.uuid4().hex
        # Each has the template's start cached, as on a server that is in use.
        await asyncio.gather(*(each.chat("Hello", 1, cache_salt=salt) for each in teams[label]))
        requests = [
            client.chat(prompt, trial.plan.reply_tokens, cache_salt=salt)
            for client, prompt in zip(teams[label], prompts, strict=True)
        ]
        rates[label].append(tokens_per_second(await asyncio.gather(*requests)))
    for label, values in rates.items():
        trial.record(f"{len(clients)} streams on {label}", "tokens/s", statistics.mean(values))
    on_base, across = map(sum, rates.values())
    trial.record("speed with adapters, against the base's", "%", 100 * across / on_base)
