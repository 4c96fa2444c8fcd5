"""The benchmark's workloads.

Prompts differ from their first words, so only a run that is meant to hit the prefix cache does.
"""

import asyncio
import base64
import functools
import io
import itertools
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from PIL import Image

from mlxserve.bench.agents import AGENTS, AgentPlan, run_conversations
from mlxserve.bench.client import Client, Timing, tokens_per_second
from mlxserve.bench.coding import CodingWorkload
from mlxserve.bench.concurrent import ConcurrentWorkloads
from mlxserve.bench.contexts import LONG_TOKENS, ContextWorkloads
from mlxserve.bench.drafts import DraftWorkloads
from mlxserve.bench.prompts import story, words
from mlxserve.bench.servers import ServerProcess

WORKLOADS = (
    "prompt",
    "streams",
    "copy",
    "one-copies",
    "repeat",
    "coding",
    "prose",
    "schema",
    "sampled",
    "pause",
    "start",
    "grammar",
    "grpc",
    "embed",
    "unequal",
    "long",
    "burst",
    "turns",
)
# These have greedy replies that are much alike in every run.
_REPETITIVE = {
    "streams",
    "copy",
    "one-copies",
    "repeat",
    "coding",
    "prose",
    "schema",
    "grammar",
    "burst",
}
_SENTENCES = 256
# A router's spare worker has done its imports by then.
_SETTLING_SECONDS = 6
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


@dataclass(frozen=True)
class BenchPlan:
    """Which workloads to run, and at what sizes."""

    workloads: list[str]
    streams: list[int]
    prompt_tokens: int
    reply_tokens: int
    pictures: int = 0
    agents: AgentPlan | None = None
    long_tokens: int = LONG_TOKENS


@dataclass
class Figure:
    """One measured quantity, with its value in each run."""

    name: str
    unit: str
    runs: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.runs)


class Workloads:
    """Runs the workloads on one server. Two servers given the same seed get the same prompts."""

    def __init__(
        self,
        client: Client,
        plan: BenchPlan,
        seed: int | None = None,
        server: ServerProcess | None = None,
    ) -> None:
        self.client = client
        self._server = server
        # A second server, which offers the same model by --models-dir and loads it on demand.
        self.router: ServerProcess | None = None
        self._plan = plan
        self._random = random.Random(seed)
        self.figures: dict[str, Figure] = {}
        # The lengths as the server counted them: not every server honours `ignore_eos`.
        self.prompt_tokens: list[int] = []
        self.reply_tokens: list[int] = []

    async def warm_up(self) -> None:
        if "embed" in self._plan.workloads:
            await self.client.embed(self._sentences())
            return
        await self.client.until_ready()
        await asyncio.gather(*(self.client.chat(self._story(), 8) for _ in range(2)))

    def steps(self, context_length: int | None) -> list[Callable[[], Awaitable[None]]]:
        """Return the plan's measurements, as functions to call in order."""
        plan, bind = self._plan, functools.partial
        # Random numbers of their own, since how many they draw depends on the server's counts.
        seed = self._random.random()
        rng = random.Random(seed)
        contexts = ContextWorkloads(self.client, rng, plan.reply_tokens, self._record)
        concurrent = ConcurrentWorkloads(self.client, random.Random(seed + 1), self._record)
        drafts = DraftWorkloads(self.client, plan.reply_tokens, self._record)
        prose = [(count, 0.0) for count in plan.streams] + [(1, 0.7)] * (1 in plan.streams)
        known: dict[str, list[Callable[[], Awaitable[None]]]] = {
            "prompt": [self._long_prompt],
            "streams": [bind(self._streams, count) for count in plan.streams],
            "copy": [bind(drafts.copy, self._random)],
            "one-copies": [bind(drafts.one_copies, self._random)],
            "repeat": [drafts.repeat],
            "coding": [CodingWorkload(self.client, plan.reply_tokens, self._record).run],
            "prose": [bind(drafts.prose, count, temperature) for count, temperature in prose],
            "schema": [drafts.schema],
            "sampled": [
                bind(self._streams, 1, ", temperature 1", temperature=1),
                bind(self._streams, 16, ", top-p 0.95", temperature=1, top_p=0.95),
            ],
            "pause": [self._pause],
            "start": [self._restart, self._unloaded],
            "grammar": [self._grammar],
            "grpc": [bind(self._grpc, count) for count in plan.streams],
            "embed": [self._embed],
            "unequal": [contexts.unequal],
            "long": [bind(contexts.long, plan.long_tokens, context_length)],
            "burst": [concurrent.burst],
            "turns": [concurrent.turns],
        }
        steps: list[Callable[[], Awaitable[None]]] = []
        for name in plan.workloads:
            for step in known[name]:
                steps.append(bind(self._apart, step) if name in _REPETITIVE else step)
        steps += [self._pictures] * bool(plan.pictures)
        return steps + ([bind(self._agents, plan.agents)] if plan.agents else [])

    async def _apart(self, step: Callable[[], Awaitable[None]]) -> None:
        async with self.client.apart():
            await step()

    async def _pause(self) -> None:
        """Measure the longest gap in one stream while another request's prompt is prefilled."""
        arrivals: list[float] = []
        stream = asyncio.create_task(self.client.chat(self._story(), 4096, (), arrivals))

        async def wait_for_chunks(count: int) -> None:
            while len(arrivals) < count and not (await asyncio.wait([stream], timeout=0.01))[0]:
                pass

        await wait_for_chunks(4)
        await self.client.chat(self._words(self._plan.prompt_tokens), 1)
        await wait_for_chunks(len(arrivals) + 1)
        stream.cancel()
        await asyncio.gather(stream, return_exceptions=True)
        gaps = [later - earlier for earlier, later in itertools.pairwise(arrivals)]
        self._record("longest pause in a prefill", "s", max(gaps, default=0.0))

    async def _restart(self) -> None:
        """Measure the time to first token after a launch, and with a prompt in the disk cache."""
        assert self._server
        document = self._words(self._plan.prompt_tokens)
        await self.client.chat(document, 1)
        # Time for a disk cache to be written.
        await asyncio.sleep(2)
        self._server.stop()
        launched = time.perf_counter()
        self._server.start()
        await self.client.until_ready()
        self._record("first token, from launch", "s", time.perf_counter() - launched)
        reply = await self.client.chat(document, 1)
        self._record("first token, read before a restart", "s", reply.first_token_seconds)

    async def _unloaded(self) -> None:
        """Measure the time to first token of a model that a running server has yet to load."""
        if self.router:
            with self.router as router:
                client = Client(router.url, None)
                async with client.http:
                    await asyncio.sleep(_SETTLING_SECONDS)
                    reply = await client.chat("Hello", 1)
            self._record("first token, unloaded model", "s", reply.first_token_seconds)

    async def _agents(self, plan: AgentPlan) -> None:
        """Measure the share of agents' prompts that comes from the prefix cache."""
        for name in AGENTS:
            usages = await run_conversations(name, self.client, plan, self._random)
            prompts = [usage.prompt_tokens for usage in usages]
            share = sum(usage.cached_tokens for usage in usages) / sum(prompts)
            self._record(f"{name}, cached", "%", 100 * share)
            self._record(f"{name}, longest prompt", "tokens", max(prompts))

    async def _grammar(self) -> None:
        """Measure the cost of constrained decoding.

        Short replies with and without a schema alternate, so a drift in speed favours neither.
        """
        schema = {"name": "chapters", "schema": _ENDLESS_LIST}
        constrained: dict[str, Any] = {
            "response_format": {"type": "json_schema", "json_schema": schema}
        }
        count, seconds = max(self._plan.reply_tokens // 4, 2), [0.0, 0.0]
        for kind in (0, 1, 1, 0) * 2:
            reply = await self.client.chat(
                self._story(), count, (), None, **constrained if kind else {}
            )
            seconds[kind] += reply.last_at - reply.first_at
        self._record("decode with a schema, against without", "%", 100 * seconds[0] / seconds[1])

    async def _grpc(self, count: int) -> None:
        """Measure throughput over HTTP and gRPC in turns, with the same prompts."""
        from mlxserve.bench import openengine

        assert self._server and self._server.grpc_port
        prompts = [self._story() for _ in range(count)]
        async with openengine.connect(self._server.grpc_port) as channel:
            await channel.channel_ready()
            transports: dict[str, Callable[[str, int], Awaitable[Timing]]] = {
                "HTTP": self.client.complete,
                "gRPC": functools.partial(openengine.generate, channel),
            }
            for name in ("HTTP", "gRPC", "gRPC", "HTTP"):
                asked = (transports[name](prompt, self._plan.reply_tokens) for prompt in prompts)
                rate = tokens_per_second(await asyncio.gather(*asked))
                self._record(f"{_streams_label(count)} over {name}", "tokens/s", rate)

    async def _embed(self) -> None:
        """Measure embedding throughput, batched and one request at a time."""
        sentences, began = self._sentences(), time.perf_counter()
        await self.client.embed(sentences)
        between = time.perf_counter()
        for sentence in sentences:
            await self.client.embed([sentence])
        together, singly = between - began, time.perf_counter() - between
        self._record("embedding in one request", "sentences/s", _SENTENCES / together)
        self._record("embedding one by one", "sentences/s", _SENTENCES / singly)

    async def _long_prompt(self) -> None:
        """Measure prefill, and the time to first token with a cold and a warm prefix cache."""
        document = self._words(self._plan.prompt_tokens)
        cold = await self.client.chat(f"{document}\n\nWhich word comes first?", 1)
        cached = await self.client.chat(f"{document}\n\nName the last word.", 1)
        self.prompt_tokens.append(cold.prompt_tokens)
        self._record("prefill", "tokens/s", cold.prompt_tokens / cold.first_token_seconds)
        self._record("first token, cold", "s", cold.first_token_seconds)
        self._record("first token, cached", "s", cached.first_token_seconds)

    async def _pictures(self) -> None:
        """Measure the time to first token with new images, and with the same ones again."""
        pictures = [self._picture() for _ in range(self._plan.pictures)]
        for state, question in (("new", "What do you see?"), ("seen", "Name the main colour.")):
            reply = await self.client.chat(question, 1, pictures)
            self._record(f"first token, {state} pictures", "s", reply.first_token_seconds)

    async def _streams(self, count: int, label: str = "", **options: Any) -> None:
        """Measure the throughput of `count` concurrent streams."""
        replies = await asyncio.gather(
            *(
                self.client.chat(self._story(), self._plan.reply_tokens, **options)
                for _ in range(count)
            )
        )
        tokens = [reply.completion_tokens for reply in replies]
        self.reply_tokens += tokens
        if count == 1 and not label and tokens[0] > 1:
            self._record("decode", "tokens/s", replies[0].decode_rate)
        self._record(_streams_label(count) + label, "tokens/s", tokens_per_second(replies))

    def _sentences(self) -> list[str]:
        return [self._words(self._random.randint(5, 20)) + "." for _ in range(_SENTENCES)]

    def _story(self) -> str:
        return story(self._random)

    def _picture(self) -> str:
        patches = Image.frombytes("RGB", (8, 8), self._random.randbytes(3 * 8 * 8))
        file = io.BytesIO()
        patches.resize((512, 512), Image.Resampling.BICUBIC).save(file, "PNG")
        return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()

    def _words(self, count: int) -> str:
        return words(self._random, count)

    def _record(self, name: str, unit: str, value: float) -> None:
        self.figures.setdefault(name, Figure(name, unit, [])).runs.append(value)


def _streams_label(count: int) -> str:
    return f"{count} stream{'s' * (count > 1)}"
