"""The workloads with long contexts: streams of unequal length, and one long conversation."""

import asyncio
import random
import sys
from collections.abc import Sequence
from typing import Any

from mlxserve.bench.client import Client, Timing
from mlxserve.bench.conversation import Conversation
from mlxserve.bench.prompts import every_word, story, words
from mlxserve.bench.trial import Trial

UNEQUAL_TOKENS = (4500, 1500, 100)
# A greedy reply to random words repeats itself, and would measure speculative decoding instead.
_SAMPLED: dict[str, Any] = {"temperature": 1, "top_p": 1}
# If the streams overlap too little, they are run again with replies this many times as long.
_REPLY_FACTORS = (1, 2, 4)
# The share of a reply's planned length that every stream must decode beside the others.
_MIN_OVERLAP = 0.25
# A prompt's length is only an estimate, and the next turn has to fit too.
_CONTEXT_SHARE = 0.95
_NEXT_TURN_TOKENS = 64


def overlapping_rate(replies: Sequence[Timing], min_tokens: float) -> float | None:
    """Return the total tokens a second, from the last stream's start to the first one's end.

    None if some stream has fewer than `min_tokens` in that time. A chunk may hold several tokens,
    so each counts for its stream's mean.
    """
    start = max(reply.first_at for reply in replies)
    end = min(reply.last_at for reply in replies)
    counts = []
    for reply in replies:
        chunks = [arrival for arrival in reply.arrivals if start < arrival <= end]
        tokens_per_chunk = (reply.completion_tokens - 1) / max(len(reply.arrivals) - 1, 1)
        counts.append(len(chunks) * tokens_per_chunk)
    if min(counts) < max(min_tokens, 1):
        return None
    return sum(counts) / (end - start)


async def unequal(trial: Trial) -> None:
    """Measure decoding while three streams with prompts of very different lengths overlap.

    The prompts go into the prefix cache first, so that the streams start together. Every run
    uses the same ones, and so skips their prefill.
    """
    client, reply_tokens = trial.client, trial.plan.reply_tokens
    prompts = await _prompts(client, random.Random(trial.seed), UNEQUAL_TOKENS)
    for prompt in prompts:
        await client.chat(prompt, 1)
    for factor in _REPLY_FACTORS:
        requests = [client.chat(prompt, factor * reply_tokens, **_SAMPLED) for prompt in prompts]
        rate = overlapping_rate(await asyncio.gather(*requests), _MIN_OVERLAP * reply_tokens)
        if rate:
            trial.record("3 unequal streams, decode", "tokens/s", rate)
            return
    url = client.http.base_url
    print(f"{url} did not decode the unequal streams together: no figure", file=sys.stderr)


async def long(trial: Trial) -> None:
    """Measure prefill, decoding and the next turn, with a long prompt that fits the context."""
    tokens, reply_tokens = trial.plan.long_tokens, trial.plan.reply_tokens
    if trial.context_length:
        fitting = int(_CONTEXT_SHARE * trial.context_length) - reply_tokens - _NEXT_TURN_TOKENS
        tokens = min(tokens, fitting)
    (prompt,) = await _prompts(trial.client, trial.rng, [tokens])
    conversation = Conversation(trial.client)
    first = await conversation.say(prompt, reply_tokens, **_SAMPLED)
    second = await conversation.say("Go on.", 1)

    trial.record("long context", "tokens", first.prompt_tokens)
    prefill_rate = first.prompt_tokens / first.first_token_seconds
    trial.record("long context, prefill", "tokens/s", prefill_rate)
    decode_rate = overlapping_rate([first], 1)
    if decode_rate:
        trial.record("long context, decode", "tokens/s", decode_rate)
    trial.record("long context, next turn's first token", "s", second.first_token_seconds)
    if second.cached_tokens is not None:
        share = second.cached_tokens / second.prompt_tokens
        trial.record("long context, next turn cached", "%", 100 * share)


async def _prompts(client: Client, rng: random.Random, lengths: Sequence[int]) -> list[str]:
    """Return prompts of about these many tokens, by the server's own count of a sample."""
    question, sample = story(rng), every_word()
    bare_tokens = (await client.chat(question, 1)).prompt_tokens
    sample_tokens = (await client.chat(f"{sample}\n\n{question}", 1)).prompt_tokens - bare_tokens
    words_per_token = len(sample.split()) / max(sample_tokens, 1)
    counts = [max(int((length - bare_tokens) * words_per_token), 1) for length in lengths]
    return [f"{words(rng, count)}\n\n{question}" for count in counts]
