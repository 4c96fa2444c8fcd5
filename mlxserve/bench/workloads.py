"""What is measured. Every prompt opens with words of its own, so only the cached run is cached."""

import asyncio
import base64
import io
import random
import statistics
from dataclasses import dataclass

from PIL import Image

from mlxserve.bench.agents import AGENTS, AgentPlan, converse
from mlxserve.bench.client import Client
from mlxserve.bench.prompts import words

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
class Plan:
    streams: list[int]
    prompt_tokens: int
    reply_tokens: int
    pictures: int = 0
    grammar: bool = False


@dataclass
class Figure:
    name: str
    unit: str
    runs: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.runs)


class Workloads:
    """Two servers given the same seed get the same prompts."""

    def __init__(self, client: Client, plan: Plan, seed: int | None = None) -> None:
        self._client = client
        self._plan = plan
        self._random = random.Random(seed)
        self.figures: dict[str, Figure] = {}
        # The lengths as the server counted them: not every server honours `ignore_eos`.
        self.prompt_tokens: list[int] = []
        self.reply_tokens: list[int] = []

    async def warm_up(self) -> None:
        await self._client.until_ready()
        await asyncio.gather(*(self._client.chat(self._story(), 8) for _ in range(2)))

    async def run_once(self) -> None:
        await self._long_prompt()
        if self._plan.pictures:
            await self._pictures()
        for count in self._plan.streams:
            await self._streams(count)
        if self._plan.grammar:
            await self._grammar()

    async def run_agents(self, plan: AgentPlan) -> None:
        for name in AGENTS:
            usages = await converse(name, self._client, plan, self._random)
            prompts = [each.prompt_tokens for each in usages]
            share = sum(each.cached_tokens for each in usages) / sum(prompts)
            self._record(f"{name}, cached", "%", 100 * share)
            self._record(f"{name}, longest prompt", "tokens", max(prompts))

    async def _grammar(self) -> None:
        """Short replies in turns, so that a drift in the machine's speed favours neither."""
        schema = {"name": "chapters", "schema": _ENDLESS_LIST}
        bound = {"response_format": {"type": "json_schema", "json_schema": schema}}
        count, seconds = max(self._plan.reply_tokens // 4, 2), [0.0, 0.0]
        for kind in (0, 1, 1, 0) * 2:
            reply = await self._client.chat(self._story(), count, (), **bound if kind else {})
            seconds[kind] += reply.last_at - reply.first_at
        self._record("decode with a schema, against without", "%", 100 * seconds[0] / seconds[1])

    async def _long_prompt(self) -> None:
        document = self._words(self._plan.prompt_tokens)
        cold = await self._client.chat(f"{document}\n\nWhich word comes first?", 1)
        cached = await self._client.chat(f"{document}\n\nName the last word.", 1)
        self.prompt_tokens.append(cold.prompt_tokens)
        self._record("prefill", "tokens/s", cold.prompt_tokens / cold.first_token_seconds)
        self._record("first token, cold", "s", cold.first_token_seconds)
        self._record("first token, cached", "s", cached.first_token_seconds)

    async def _pictures(self) -> None:
        pictures = [self._picture() for _ in range(self._plan.pictures)]
        for state, question in (("new", "What do you see?"), ("seen", "Name the main colour.")):
            reply = await self._client.chat(question, 1, pictures)
            self._record(f"first token, {state} pictures", "s", reply.first_token_seconds)

    async def _streams(self, count: int) -> None:
        replies = await asyncio.gather(
            *(self._client.chat(self._story(), self._plan.reply_tokens) for _ in range(count))
        )
        tokens = [reply.completion_tokens for reply in replies]
        self.reply_tokens += tokens
        if count == 1 and tokens[0] > 1:
            seconds = replies[0].last_at - replies[0].first_at
            self._record("decode", "tokens/s", (tokens[0] - 1) / seconds)
        seconds = max(each.last_at for each in replies) - min(each.sent_at for each in replies)
        self._record(f"{count} stream{'s' * (count > 1)}", "tokens/s", sum(tokens) / seconds)

    def _story(self) -> str:
        return f"{self._words(4)}: write a long story, in ten chapters, that uses these words."

    def _picture(self) -> str:
        patches = Image.frombytes("RGB", (8, 8), self._random.randbytes(3 * 8 * 8))
        file = io.BytesIO()
        patches.resize((512, 512), Image.Resampling.BICUBIC).save(file, "PNG")
        return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()

    def _words(self, count: int) -> str:
        return words(self._random, count)

    def _record(self, name: str, unit: str, value: float) -> None:
        self.figures.setdefault(name, Figure(name, unit, [])).runs.append(value)
