"""How much of an agent's prompts comes from the cache, with requests shaped as agents send them.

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

Json = dict[str, Any]

_REPLY_TOKENS = 16
# The user speaks once in this many turns, and templates then drop the reasoning before that.
_USER_TURN = 5


@dataclass(frozen=True)
class AgentPlan:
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
class Usage:
    prompt_tokens: int
    cached_tokens: int


class _Agent(ABC):
    def __init__(
        self, client: Client, chance: random.Random, system: str, tools: list[Json]
    ) -> None:
        self._client = client
        self._chance = chance
        self._system = system
        self._tools = tools
        self._history: list[Json] = []

    async def turn(self, number: int, result_tokens: int) -> Usage:
        if number % _USER_TURN == 0:
            self._say(words(self._chance, 20))
        reply, usage = await self._send(self._system, self._history, self._tools)
        arguments = {"path": words(self._chance, 2)}
        result = words(self._chance, result_tokens)
        self._call(
            reply, f"call_{number}", self._chance.choice(self._tools)["name"], arguments, result
        )
        title = [{"role": "user", "content": words(self._chance, 20)}]
        await self._send("Give this conversation a short title.", title, [])
        return usage

    @abstractmethod
    def _say(self, text: str) -> None: ...

    @abstractmethod
    def _call(self, reply: list[Json], call: str, name: str, given: Json, result: str) -> None: ...

    @abstractmethod
    async def _send(
        self, system: str, history: list[Json], tools: list[Json]
    ) -> tuple[list[Json], Usage]: ...


class _ClaudeCode(_Agent):
    def _say(self, text: str) -> None:
        self._history.append({"role": "user", "content": [{"type": "text", "text": text}]})
        self._history.append({"role": "system", "content": words(self._chance, 20)})

    def _call(self, reply: list[Json], call: str, name: str, given: Json, result: str) -> None:
        use = {"type": "tool_use", "id": call, "name": name, "input": given}
        answer = {"type": "tool_result", "tool_use_id": call, "content": result}
        self._history.append({"role": "assistant", "content": [*reply, use]})
        self._history.append({"role": "user", "content": [answer]})

    async def _send(
        self, system: str, history: list[Json], tools: list[Json]
    ) -> tuple[list[Json], Usage]:
        billing = f"x-anthropic-billing-header: cch={self._chance.getrandbits(20):x};"
        body = {
            "system": [{"type": "text", "text": text} for text in (billing, system)],
            "messages": history,
            "tools": [each | {"input_schema": each["parameters"]} for each in tools],
            "thinking": {"type": "adaptive"},
            "max_tokens": _REPLY_TOKENS,
        }
        message = await self._client.post("/v1/messages", body)
        usage = message["usage"]
        cached = usage.get("cache_read_input_tokens") or 0
        fresh = usage["input_tokens"] + (usage.get("cache_creation_input_tokens") or 0)
        said = [block for block in message["content"] if block["type"] != "tool_use"]
        return said, Usage(fresh + cached, cached)


class _Codex(_Agent):
    def _say(self, text: str) -> None:
        self._history.append({"role": "user", "content": [{"type": "input_text", "text": text}]})

    def _call(self, reply: list[Json], call: str, name: str, given: Json, result: str) -> None:
        self._history += [
            *reply,
            {
                "type": "function_call",
                "call_id": call,
                "name": name,
                "arguments": json.dumps(given),
            },
            {"type": "function_call_output", "call_id": call, "output": result},
        ]

    async def _send(
        self, system: str, history: list[Json], tools: list[Json]
    ) -> tuple[list[Json], Usage]:
        rules = [
            {"role": "developer", "content": text} for text in (system, "Work in this folder.")
        ]
        body = {
            "input": [*rules, *history],
            "tools": [*({"type": "function"} | each for each in tools), {"type": "web_search"}],
            "store": False,
            "max_output_tokens": _REPLY_TOKENS,
        }
        response = await self._client.post("/v1/responses", body)
        usage = response["usage"]
        said = [item for item in response["output"] if item["type"] != "function_call"]
        return said, Usage(usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"])


AGENTS: dict[str, type[_ClaudeCode | _Codex]] = {"Claude Code": _ClaudeCode, "Codex": _Codex}


async def converse(
    name: str, client: Client, plan: AgentPlan, chance: random.Random
) -> list[Usage]:
    """Of every turn but each conversation's first. The conversations take turns."""
    system = words(chance, plan.system_tokens)
    tools = [_tool(number, chance) for number in range(plan.tools)]
    agents = [AGENTS[name](client, chance, system, tools) for _ in range(plan.conversations)]
    turns = [(agent, number) for number in range(plan.turns) for agent in agents]
    usages = [await agent.turn(number, plan.result_tokens) for agent, number in turns]
    return usages[plan.conversations :]


def _tool(number: int, chance: random.Random) -> Json:
    path = {"type": "string", "description": words(chance, 10)}
    parameters = {"type": "object", "properties": {"path": path}, "required": ["path"]}
    return {"name": f"tool_{number}", "description": words(chance, 40), "parameters": parameters}
