"""Measures prefix cache hits on conversations that are shaped as coding agents send them.

The model's own reply is sent back each turn. A tool call is added to it, since a small model makes
none, and then the call's result. A request for a title comes between any two turns.
"""

import json
import random
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from mlxserve.bench.client import Client
from mlxserve.bench.prompts import words
from mlxserve.bench.trial import Trial

Json = dict[str, Any]

_REPLY_TOKENS = 16
# The user speaks once in this many turns, and templates then drop the reasoning before that.
_USER_TURN = 5


@dataclass(frozen=True)
class AgentPlan:
    """The size of the simulated conversations."""

    turns: int = 10
    tools: int = 4
    conversations: int = 1
    system_tokens: int = 2000
    result_tokens: int = 100


AGENT_PLANS = {
    "short": AgentPlan(),
    "long": AgentPlan(turns=100, tools=40, conversations=3, result_tokens=360),
}


@dataclass(frozen=True)
class PromptUsage:
    """A prompt's length, and how much of it came from the prefix cache."""

    prompt_tokens: int
    cached_tokens: int


class _Agent(ABC):
    """One simulated conversation."""

    def __init__(self, client: Client, rng: random.Random, system: str, tools: list[Json]) -> None:
        self._client = client
        self._rng = rng
        self._system = system
        self._tools = tools
        self._history: list[Json] = []

    async def turn(self, number: int, result_tokens: int) -> PromptUsage:
        """Send a request, add its reply and a tool call to the history, and ask for a title."""
        if number % _USER_TURN == 0:
            self._add_user_message(words(self._rng, 20))
        reply, usage = await self._send(self._system, self._history, self._tools)
        arguments = {"path": words(self._rng, 2)}
        result = words(self._rng, result_tokens)
        self._add_tool_call(
            reply, f"call_{number}", self._rng.choice(self._tools)["name"], arguments, result
        )
        title = [{"role": "user", "content": words(self._rng, 20)}]
        await self._send("Give this conversation a short title.", title, [])
        return usage

    @abstractmethod
    def _add_user_message(self, text: str) -> None: ...

    @abstractmethod
    def _add_tool_call(
        self, reply: list[Json], call: str, name: str, arguments: Json, result: str
    ) -> None: ...

    @abstractmethod
    async def _send(
        self, system: str, history: list[Json], tools: list[Json]
    ) -> tuple[list[Json], PromptUsage]: ...


class _ClaudeCode(_Agent):
    """Sends Anthropic messages, as Claude Code does."""

    def _add_user_message(self, text: str) -> None:
        self._history.append({"role": "user", "content": [{"type": "text", "text": text}]})
        self._history.append({"role": "system", "content": words(self._rng, 20)})

    def _add_tool_call(
        self, reply: list[Json], call: str, name: str, arguments: Json, result: str
    ) -> None:
        use = {"type": "tool_use", "id": call, "name": name, "input": arguments}
        answer = {"type": "tool_result", "tool_use_id": call, "content": result}
        self._history.append({"role": "assistant", "content": [*reply, use]})
        self._history.append({"role": "user", "content": [answer]})

    async def _send(
        self, system: str, history: list[Json], tools: list[Json]
    ) -> tuple[list[Json], PromptUsage]:
        billing = f"x-anthropic-billing-header: cch={self._rng.getrandbits(20):x};"
        body = {
            "system": [{"type": "text", "text": text} for text in (billing, system)],
            "messages": history,
            "tools": [tool | {"input_schema": tool["parameters"]} for tool in tools],
            "thinking": {"type": "adaptive"},
            "max_tokens": _REPLY_TOKENS,
        }
        message = await self._client.post("/v1/messages", body)
        usage = message["usage"]
        cached = usage.get("cache_read_input_tokens") or 0
        fresh = usage["input_tokens"] + (usage.get("cache_creation_input_tokens") or 0)
        content = [block for block in message["content"] if block["type"] != "tool_use"]
        return content, PromptUsage(fresh + cached, cached)


class _Codex(_Agent):
    """Sends Responses API requests, as Codex does."""

    def _add_user_message(self, text: str) -> None:
        self._history.append({"role": "user", "content": [{"type": "input_text", "text": text}]})

    def _add_tool_call(
        self, reply: list[Json], call: str, name: str, arguments: Json, result: str
    ) -> None:
        self._history += [
            *reply,
            {
                "type": "function_call",
                "call_id": call,
                "name": name,
                "arguments": json.dumps(arguments),
            },
            {"type": "function_call_output", "call_id": call, "output": result},
        ]

    async def _send(
        self, system: str, history: list[Json], tools: list[Json]
    ) -> tuple[list[Json], PromptUsage]:
        rules = [
            {"role": "developer", "content": text} for text in (system, "Work in this folder.")
        ]
        body = {
            "input": [*rules, *history],
            "tools": [*({"type": "function"} | tool for tool in tools), {"type": "web_search"}],
            "store": False,
            "max_output_tokens": _REPLY_TOKENS,
        }
        response = await self._client.post("/v1/responses", body)
        usage = response["usage"]
        content = [item for item in response["output"] if item["type"] != "function_call"]
        return content, PromptUsage(
            usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
        )


AGENTS: dict[str, type[_ClaudeCode | _Codex]] = {"Claude Code": _ClaudeCode, "Codex": _Codex}


async def cache_hits(trial: Trial) -> None:
    """Measure the share of each agent's prompts that comes from the prefix cache."""
    plan = AGENT_PLANS[trial.plan.agents]
    for name in AGENTS:
        usages = await _run_conversations(name, trial.client, plan, trial.rng)
        prompts = [usage.prompt_tokens for usage in usages]
        share = sum(usage.cached_tokens for usage in usages) / sum(prompts)
        trial.record(f"{name}, cached", "%", 100 * share)
        trial.record(f"{name}, longest prompt", "tokens", max(prompts))


async def _run_conversations(
    name: str, client: Client, plan: AgentPlan, rng: random.Random
) -> list[PromptUsage]:
    """Interleave the conversations, and return the usage of every turn but their first."""
    system = words(rng, plan.system_tokens)
    tools = [_tool(number, rng) for number in range(plan.tools)]
    agents = [AGENTS[name](client, rng, system, tools) for _ in range(plan.conversations)]
    turns = [(agent, number) for number in range(plan.turns) for agent in agents]
    usages = [await agent.turn(number, plan.result_tokens) for agent, number in turns]
    return usages[plan.conversations :]


def _tool(number: int, rng: random.Random) -> Json:
    path = {"type": "string", "description": words(rng, 10)}
    parameters = {"type": "object", "properties": {"path": path}, "required": ["path"]}
    return {"name": f"tool_{number}", "description": words(rng, 40), "parameters": parameters}
