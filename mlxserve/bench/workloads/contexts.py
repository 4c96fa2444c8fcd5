"""The workloads with long contexts: streams of unequal length, and one long conversation."""

import asyncio
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any

from mlxserve.bench.client import Client, Timing
from mlxserve.bench.prompts import every_word, story, words

UNEQUAL_TOKENS = (4500, 1500, 100)
LONG_TOKENS = 16_000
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
    counts = [
        sum(start < arrival <= end for arrival in reply.arrivals)
        * (reply.completion_tokens - 1)
        / max(len(reply.arrivals) - 1, 1)
        for reply in replies
    ]
    return sum(counts) / (end - start) if min(counts) >= max(min_tokens, 1) else None


class ContextWorkloads:
    """Runs these workloads on one server, and hands each figure to `record`."""

    def __init__(
        self,
        client: Client,
        rng: random.Random,
        reply_tokens: int,
        record: Callable[[str, str, float], None],
    ) -> None:
        self._client = client
        self._random = rng
        self._reply_tokens = reply_tokens
        self._record = record
        self._unequal_prompts: list[str] = []

    async def unequal(self) -> None:
        """Measure decoding while three streams with prompts of very different lengths overlap.

        The prompts go into the prefix cache first, so that the streams start together. Every run
        uses the same ones, and so skips their prefill.
        """
        prompts = self._unequal_prompts = self._unequal_prompts or await self._prompts(
            *UNEQUAL_TOKENS
        )
        for prompt in prompts:
            await self._client.chat(prompt, 1)
        for factor in _REPLY_FACTORS:
            length = factor * self._reply_tokens
            replies = await asyncio.gather(
                *(self._client.chat(prompt, length, **_SAMPLED) for prompt in prompts)
            )
            if rate := overlapping_rate(replies, _MIN_OVERLAP * self._reply_tokens):
                self._record("3 unequal streams, decode", "tokens/s", rate)
                return
        url = self._client.http.base_url
        print(f"{url} did not decode the unequal streams together: no figure", file=sys.stderr)

    async def long(self, tokens: int, context_length: int | None) -> None:
        """Measure prefill, decoding and the next turn, with a long prompt that fits the context."""
        if context_length:
            fitting = int(_CONTEXT_SHARE * context_length) - self._reply_tokens - _NEXT_TURN_TOKENS
            tokens = min(tokens, fitting)
        (prompt,) = await self._prompts(tokens)
        first = await self._client.chat(prompt, self._reply_tokens, **_SAMPLED)
        history = [
            {"role": "user", "content": prompt},
            {"role": "assistant", "content": first.text},
        ]
        second = await self._client.chat("Go on.", 1, history=history)
        prefill = first.prompt_tokens / first.first_token_seconds
        self._record("long context", "tokens", first.prompt_tokens)
        self._record("long context, prefill", "tokens/s", prefill)
        if decode := overlapping_rate([first], 1):
            self._record("long context, decode", "tokens/s", decode)
        self._record("long context, next turn's first token", "s", second.first_token_seconds)
        if second.cached_tokens is not None:
            share = second.cached_tokens / second.prompt_tokens
            self._record("long context, next turn cached", "%", 100 * share)

    async def _prompts(self, *lengths: int) -> list[str]:
        """Return prompts of about these many tokens, by the server's own count of a sample."""
        question, sample = story(self._random), every_word()
        bare = (await self._client.chat(question, 1)).prompt_tokens
        sampled = (await self._client.chat(f"{sample}\n\n{question}", 1)).prompt_tokens
        words_per_token = len(sample.split()) / max(sampled - bare, 1)
        counts = (max(int((length - bare) * words_per_token), 1) for length in lengths)
        return [f"{words(self._random, count)}\n\n{question}" for count in counts]
