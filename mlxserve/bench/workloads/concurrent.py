"""The workloads in which prompts arrive while other requests run: a burst, and agents' turns."""

import asyncio
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from mlxserve.bench.client import Client, Timing, elapsed_seconds, tokens_per_second
from mlxserve.bench.prompts import words

_BURST_PROMPTS = 64
_BURST_REPLY_TOKENS = 16
# Lengths are in words, of about a token each. Going by a server's own count of tokens could give
# two servers different prompts.
_CONTEXT_WORDS = (200, 600, 1200, 2400)
_MESSAGE_WORDS = (50, 90)
_TURNS = 3
_TURN_REPLY_TOKENS = 24
# Not every server honours `ignore_eos`, so the prompts ask for more than a reply has room for.
_INSTRUCTION = "write a long story with these words."


@dataclass
class Agent:
    """One conversation: its history so far, and the messages of its timed turns."""

    history: list[dict[str, str]]
    messages: list[str]

    async def say(self, client: Client, message: str, max_tokens: int) -> Timing:
        """Send the history and a new message, and add the message and its reply to the history."""
        reply = await client.chat(message, max_tokens, history=self.history)
        self.history.append({"role": "user", "content": message})
        self.history.append({"role": "assistant", "content": reply.text})
        return reply

    async def take_turns(self, client: Client) -> list[Timing]:
        return [await self.say(client, message, _TURN_REPLY_TOKENS) for message in self.messages]


class ConcurrentWorkloads:
    """Runs these workloads on one server, and hands each figure to `record`."""

    def __init__(
        self, client: Client, rng: random.Random, record: Callable[[str, str, float], None]
    ) -> None:
        self._client = client
        self._random = rng
        self._record = record

    async def burst(self) -> None:
        """Measure throughput and the wait for a first token, with many short prompts at once."""
        prompts = [self._message(6) for _ in range(_BURST_PROMPTS)]
        replies = await asyncio.gather(
            *(self._client.chat(prompt, _BURST_REPLY_TOKENS) for prompt in prompts)
        )
        waits = [reply.first_token_seconds for reply in replies]
        self._record("burst", "tokens/s", tokens_per_second(replies))
        self._record("burst, median first token", "s", statistics.median(waits))
        self._record("burst, slowest first token", "s", max(waits))

    async def turns(self) -> None:
        """Measure agents of unequal context that take their turns side by side."""
        agents = [self._new_agent(length) for length in _CONTEXT_WORDS]
        for agent in agents:
            await agent.say(self._client, "Are you ready?", 1)
        conversations = await asyncio.gather(*(agent.take_turns(self._client) for agent in agents))
        replies = [reply for conversation in conversations for reply in conversation]
        waits = [reply.first_token_seconds for reply in replies]
        lengths = [reply.completion_tokens for reply in replies]
        self._record("turns, all", "s", elapsed_seconds(replies))
        self._record("turns, median first token", "s", statistics.median(waits))
        # A server whose replies end early has done less in its time.
        self._record("turns, mean reply", "tokens", statistics.mean(lengths))

    def _new_agent(self, context_words: int) -> Agent:
        """Draw all of its text now, so that the order in which replies come changes none of it."""
        system = {"role": "system", "content": words(self._random, context_words)}
        lengths = [self._random.randint(*_MESSAGE_WORDS) for _ in range(_TURNS)]
        return Agent([system], [self._message(length) for length in lengths])

    def _message(self, word_count: int) -> str:
        return f"{words(self._random, word_count)}: {_INSTRUCTION}"
