"""The workloads that show what speculative decoding gains: copies, repeats, prose and a schema.

Replies end where the model ends them. Text forced past its end repeats itself, and drafts too well.
"""

import asyncio
import statistics

from mlxserve.bench.client import Timing, tokens_per_second
from mlxserve.bench.prompts import rename
from mlxserve.bench.trial import Trial
from mlxserve.bench.workloads.contexts import overlapping_rate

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


async def copy(trial: Trial) -> None:
    """Measure decoding when the reply repeats the prompt."""
    reply = await _copy(trial, rename(trial.rng))
    trial.record("copying code", "tokens/s", reply.decode_rate)


async def prose(trial: Trial) -> None:
    """Measure replies with little to copy, which only a trained drafter can guess."""
    questions = trial.take(_PROSE, trial.streams)
    replies = await asyncio.gather(*(_ask(trial, question) for question in questions))
    if trial.streams == 1:
        _record_stream(trial, "prose", replies[0])
    else:
        trial.record(f"prose, {trial.streams} streams", "tokens/s", tokens_per_second(replies))


async def sampled_prose(trial: Trial) -> None:
    """Measure the same for a single stream at a chat's usual temperature."""
    if trial.streams == 1:
        (question,) = trial.take(_PROSE)
        _record_stream(trial, "prose, temperature 0.7", await _ask(trial, question, 0.7))


async def repeat(trial: Trial) -> None:
    """Measure a reply that another conversation has had."""
    (question,) = trial.take(_PROSE)
    await _ask(trial, question)
    _record_stream(trial, "a repeated reply", await _ask(trial, question))


async def one_copies(trial: Trial) -> None:
    """Measure four streams, of which one copies and three write prose."""
    code = rename(trial.rng)
    # So that all four start together.
    await trial.client.chat(code, 1)
    others = [_ask(trial, question) for question in trial.take(_PROSE, 3)]
    replies = await asyncio.gather(_copy(trial, code), *others)
    name = "4 streams, one copying"
    trial.record(name, "tokens/s", tokens_per_second(replies))
    rate = overlapping_rate(replies, 1)
    if rate:
        trial.record(f"{name}, while all decode", "tokens/s", rate)
    others_rate = statistics.mean(reply.decode_rate for reply in replies[1:])
    trial.record(f"{name}, each of the others", "tokens/s", others_rate)


async def schema(trial: Trial) -> None:
    """Measure a reply whose keys the grammar forces."""
    (person,) = trial.take(_PEOPLE)
    named_schema = {"name": "person", "schema": _RECORD}
    reply = await trial.client.chat(
        f"Invent a {person}, and describe them in JSON.",
        trial.plan.reply_tokens,
        ignore_eos=False,
        response_format={"type": "json_schema", "json_schema": named_schema},
    )
    trial.record("a schema of seven keys", "tokens/s", reply.decode_rate)


async def _ask(trial: Trial, question: str, temperature: float = 0) -> Timing:
    max_tokens = trial.plan.reply_tokens
    return await trial.client.chat(question, max_tokens, ignore_eos=False, temperature=temperature)


async def _copy(trial: Trial, code: str) -> Timing:
    return await trial.client.chat(code, trial.plan.reply_tokens * 3 // 2, ignore_eos=False)


def _record_stream(trial: Trial, name: str, reply: Timing) -> None:
    """Record a stream's speed, and its tokens a pass if the server counts its drafts."""
    trial.record(name, "tokens/s", reply.decode_rate)
    if reply.accepted_tokens is not None:
        num_tokens = reply.completion_tokens - 1
        num_passes = max(num_tokens - reply.accepted_tokens, 1)
        trial.record(f"{name}, a pass", "tokens", num_tokens / num_passes)
