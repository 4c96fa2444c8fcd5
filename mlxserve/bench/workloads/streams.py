"""The workloads that time decoding: greedy, sampled, with a grammar, and over gRPC."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from mlxserve.bench.client import Timing, tokens_per_second
from mlxserve.bench.prompts import story
from mlxserve.bench.trial import Trial

# Never complete within a reply, so that every token is masked.
_ENDLESS_LIST = {
    "type": "array",
    "minItems": 1000,
    "items": {
        "type": "object",
        "properties": {"title": {"type": "string"}, "summary": {"type": "string"}},
        "required": ["title", "summary"],
    },
}


async def greedy(trial: Trial) -> None:
    """Measure the throughput of concurrent streams, and the decoding speed of a single one."""
    replies = await _stories(trial, trial.streams)
    if trial.streams == 1 and replies[0].completion_tokens > 1:
        trial.record("decode", "tokens/s", replies[0].decode_rate)
    trial.record(_label(trial.streams), "tokens/s", tokens_per_second(replies))


async def one_sampled(trial: Trial) -> None:
    replies = await _stories(trial, 1, temperature=1)
    trial.record("1 stream, temperature 1", "tokens/s", tokens_per_second(replies))


async def many_with_top_p(trial: Trial) -> None:
    replies = await _stories(trial, 16, temperature=1, top_p=0.95)
    trial.record("16 streams, top-p 0.95", "tokens/s", tokens_per_second(replies))


async def grammar(trial: Trial) -> None:
    """Measure the cost of constrained decoding.

    Short replies with and without a schema alternate, so a drift in speed favours neither.
    """
    schema = {"type": "json_schema", "json_schema": {"name": "chapters", "schema": _ENDLESS_LIST}}
    options: dict[str, dict[str, Any]] = {"free": {}, "constrained": {"response_format": schema}}
    seconds = dict.fromkeys(options, 0.0)
    max_tokens = max(trial.plan.reply_tokens // 4, 2)
    for kind in ("free", "constrained", "constrained", "free") * 2:
        reply = await trial.client.chat(story(trial.rng), max_tokens, **options[kind])
        seconds[kind] += reply.last_at - reply.first_at
    share = seconds["free"] / seconds["constrained"]
    trial.record("decode with a schema, against without", "%", 100 * share)


async def grpc(trial: Trial) -> None:
    """Measure throughput over HTTP and gRPC in turns, with the same prompts."""
    # gRPC is an optional dependency.
    from mlxserve.bench import openengine

    assert trial.server.grpc_port
    prompts = [story(trial.rng) for _ in range(trial.streams)]
    async with openengine.connect(trial.server.grpc_port) as channel:
        await channel.channel_ready()
        transports: dict[str, Callable[[str, int], Awaitable[Timing]]] = {
            "HTTP": trial.client.complete,
            "gRPC": functools.partial(openengine.generate, channel),
        }
        for name in ("HTTP", "gRPC", "gRPC", "HTTP"):
            requests = [transports[name](prompt, trial.plan.reply_tokens) for prompt in prompts]
            rate = tokens_per_second(await asyncio.gather(*requests))
            trial.record(f"{_label(trial.streams)} over {name}", "tokens/s", rate)


async def _stories(trial: Trial, count: int, **options: Any) -> list[Timing]:
    max_tokens = trial.plan.reply_tokens
    requests = [trial.client.chat(story(trial.rng), max_tokens, **options) for _ in range(count)]
    replies = await asyncio.gather(*requests)
    trial.contestant.reply_tokens.extend(reply.completion_tokens for reply in replies)
    return replies


def _label(count: int) -> str:
    if count == 1:
        return "1 stream"
    return f"{count} streams"
