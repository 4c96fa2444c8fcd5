"""The workloads in which prompts arrive while other requests run: a burst, and agents' turns."""

import asyncio
import random
import statistics

from mlxserve.bench.client import Timing, elapsed_seconds, tokens_per_second
from mlxserve.bench.conversation import Conversation
from mlxserve.bench.prompts import words
from mlxserve.bench.trial import Trial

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


async def burst(trial: Trial) -> None:
    """Measure throughput and the wait for a first token, with many short prompts at once."""
    prompts = [_message(trial.rng, 6) for _ in range(_BURST_PROMPTS)]
    requests = [trial.client.chat(prompt, _BURST_REPLY_TOKENS) for prompt in prompts]
    replies = await asyncio.gather(*requests)
    waits = [reply.first_token_seconds for reply in replies]
    trial.record("burst", "tokens/s", tokens_per_second(replies))
    trial.record("burst, median first token", "s", statistics.median(waits))
    trial.record("burst, slowest first token", "s", max(waits))


async def turns(trial: Trial) -> None:
    """Measure agents of unequal context that take their turns side by side."""
    agents = []
    for context_words in _CONTEXT_WORDS:
        system = {"role": "system", "content": words(trial.rng, context_words)}
        conversation = Conversation(trial.client, [system])
        await conversation.say("Are you ready?", 1)
        # Drawn now, so that the order in which replies come changes none of them.
        messages = [_message(trial.rng, trial.rng.randint(*_MESSAGE_WORDS)) for _ in range(_TURNS)]
        agents.append((conversation, messages))

    replies: list[Timing] = []

    async def take_turns(conversation: Conversation, messages: list[str]) -> None:
        for message in messages:
            replies.append(await conversation.say(message, _TURN_REPLY_TOKENS))

    await asyncio.gather(*(take_turns(*agent) for agent in agents))
    waits = [reply.first_token_seconds for reply in replies]
    lengths = [reply.completion_tokens for reply in replies]
    trial.record("turns, all", "s", elapsed_seconds(replies))
    trial.record("turns, median first token", "s", statistics.median(waits))
    # A server whose replies end early has done less in its time.
    trial.record("turns, mean reply", "tokens", statistics.mean(lengths))


def _message(rng: random.Random, word_count: int) -> str:
    return f"{words(rng, word_count)}: {_INSTRUCTION}"
