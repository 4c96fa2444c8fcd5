"""The workloads that show what speculative decoding gains: copies, repeats, prose and a schema.

Replies end where the model ends them. Text forced past its end repeats itself, and drafts too well.
"""

import asyncio
import itertools
import random
import statistics
from collections import defaultdict
from collections.abc import Callable

from mlxserve.bench.client import Client, Timing, tokens_per_second
from mlxserve.bench.contexts import overlapping_rate
from mlxserve.bench.prompts import rename

# Of other kinds and wording than the prompts that `train-drafter` makes, or holds out.
_PROSE = (
    "Two flatmates keep quarrelling over the washing-up. Mediate between them.",
    "Suppose the Moon vanished tonight. Walk us through the following year.",
    "Pretend to be a museum guard, and recall your strangest night on duty.",
    "Which matters more in a violinist, talent or practice? Defend your answer.",
    "Turn this note into a full announcement: pool shut Monday, pipes, sorry, back Friday.",
    "A child asks where the wind comes from. What do you say?",
    "Our bakery's sales fell by a third this spring. Think through the possible causes.",
    "Pen a farewell message for a colleague who is retiring after thirty years.",
    "Rebut the claim that handwriting no longer matters.",
    "Narrate the last minute of a close rowing race, as a radio commentator.",
    "I have one free afternoon in a strange city and no map. Where should I start, and why?",
    "Interpret the saying that still waters run deep.",
    "Coach me through apologising to an old classmate.",
    "Predict what kitchens will look like a century from now.",
    "Compose the notice for a lost parrot, with its habits and a reward.",
    "Reflect on why people keep things that they never use.",
)
_PEOPLE = "nurse", "pilot", "potter", "judge", "baker", "sailor", "plumber", "dancer"
_FIELDS = {
    "first_name": {"type": "string", "maxLength": 20},
    "last_name": {"type": "string", "maxLength": 20},
    "age_in_years": {"type": "integer", "minimum": 18, "maximum": 99},
    "city_of_birth": {"type": "string", "maxLength": 20},
    "employment_status": {"enum": ["employed", "self_employed", "retired"]},
    "is_married": {"type": "boolean"},
    "favourite_food": {"type": "string", "maxLength": 20},
}
_RECORD = {
    "type": "object",
    "properties": _FIELDS,
    "required": list(_FIELDS),
    "additionalProperties": False,
}


class DraftWorkloads:
    """Each run takes the next prompts of a list, so all servers get the same ones."""

    def __init__(
        self, client: Client, reply_tokens: int, record: Callable[[str, str, float], None]
    ) -> None:
        self._client, self._reply_tokens, self._record = client, reply_tokens, record
        self._prose: dict[str, itertools.cycle[str]] = defaultdict(lambda: itertools.cycle(_PROSE))
        self._people = itertools.cycle(_PEOPLE)

    async def copy(self, rng: random.Random) -> None:
        """Measure decoding when the reply repeats the prompt."""
        reply = await self._client.chat(rename(rng), self._reply_tokens * 3 // 2, ignore_eos=False)
        self._record("copying code", "tokens/s", reply.decode_rate)

    async def prose(self, streams: int, temperature: float) -> None:
        """Measure replies with little to copy, which only a trained drafter can guess."""
        name = "prose" + f", {streams} streams" * (streams > 1)
        name += f", temperature {temperature}" * bool(temperature)
        asked = (
            self._client.chat(text, self._reply_tokens, ignore_eos=False, temperature=temperature)
            for text in itertools.islice(self._prose[name], streams)
        )
        first, *others = replies = await asyncio.gather(*asked)
        self._record(name, "tokens/s", tokens_per_second(replies) if others else first.decode_rate)
        if not others:
            self._record_tokens_a_pass(name, first)

    async def repeat(self) -> None:
        """Measure a reply that another conversation has had."""
        question = next(self._prose["repeat"])
        await self._client.chat(question, self._reply_tokens, ignore_eos=False)
        reply = await self._client.chat(question, self._reply_tokens, ignore_eos=False)
        self._record("a repeated reply", "tokens/s", reply.decode_rate)
        self._record_tokens_a_pass("a repeated reply", reply)

    async def one_copies(self, rng: random.Random) -> None:
        """Measure four streams, of which one copies and three write prose."""
        code = rename(rng)
        # So that all four start together.
        await self._client.chat(code, 1)
        asked = [self._client.chat(code, self._reply_tokens * 3 // 2, ignore_eos=False)]
        for question in itertools.islice(self._prose["one copies"], 3):
            asked.append(self._client.chat(question, self._reply_tokens, ignore_eos=False))
        replies = await asyncio.gather(*asked)
        name = "4 streams, one copying"
        self._record(name, "tokens/s", tokens_per_second(replies))
        if rate := overlapping_rate(replies, 1):
            self._record(f"{name}, while all decode", "tokens/s", rate)
        others = statistics.mean(reply.decode_rate for reply in replies[1:])
        self._record(f"{name}, each of the others", "tokens/s", others)

    async def schema(self) -> None:
        """Measure a reply whose keys the grammar forces."""
        schema = {"type": "json_schema", "json_schema": {"name": "person", "schema": _RECORD}}
        question = f"Invent a {next(self._people)}, and describe them in JSON."
        reply = await self._client.chat(
            question, self._reply_tokens, ignore_eos=False, response_format=schema
        )
        self._record("a schema of seven keys", "tokens/s", reply.decode_rate)

    def _record_tokens_a_pass(self, name: str, reply: Timing) -> None:
        if reply.accepted_tokens is not None:
            num_tokens = reply.completion_tokens - 1
            num_passes = max(num_tokens - reply.accepted_tokens, 1)
            self._record(f"{name}, a pass", "tokens", num_tokens / num_passes)
