"""The workloads that time prefill: a long prompt, its effect on a stream, and pictures."""

import asyncio
import base64
import io
import itertools
import random

from PIL import Image

from mlxserve.bench.prompts import SENTENCES, story, words
from mlxserve.bench.trial import Trial


async def long_prompt(trial: Trial) -> None:
    """Measure prefill, and the time to first token with a cold and a warm prefix cache."""
    document = words(trial.rng, trial.plan.prompt_tokens)
    cold = await trial.client.chat(f"{document}\n\nWhich word comes first?", 1)
    cached = await trial.client.chat(f"{document}\n\nName the last word.", 1)
    trial.contestant.prompt_tokens.append(cold.prompt_tokens)
    trial.record("prefill", "tokens/s", cold.prompt_tokens / cold.first_token_seconds)
    trial.record("first token, cold", "s", cold.first_token_seconds)
    trial.record("first token, cached", "s", cached.first_token_seconds)


async def whole_reply(trial: Trial) -> None:
    """Measure a greedy reply to a new prompt, and keep its text to compare with the rivals'."""
    # Prose, since after random words many tokens are nearly tied. A sentence has about 7 tokens.
    sentences = trial.rng.choices(SENTENCES, k=max(trial.plan.prompt_tokens // 7, 1))
    question = f"{' '.join(sentences)}\n\nWhat kind of place is this?"
    reply = await trial.client.chat(question, trial.plan.reply_tokens, ignore_eos=False)
    trial.contestant.prompt_tokens.append(reply.prompt_tokens)
    trial.contestant.replies.append(reply.text)
    trial.record("a reply's first token", "s", reply.first_token_seconds)
    trial.record("a reply's decoding", "tokens/s", reply.decode_rate)


async def pause(trial: Trial) -> None:
    """Measure the longest gap in one stream while another request's prompt is prefilled."""
    arrivals: list[float] = []
    stream = asyncio.create_task(trial.client.chat(story(trial.rng), 4096, arrivals=arrivals))

    async def wait_for_chunks(count: int) -> None:
        while len(arrivals) < count and not stream.done():
            await asyncio.wait([stream], timeout=0.01)

    await wait_for_chunks(4)
    await trial.client.chat(words(trial.rng, trial.plan.prompt_tokens), 1)
    await wait_for_chunks(len(arrivals) + 1)
    stream.cancel()
    await asyncio.gather(stream, return_exceptions=True)
    gaps = [later - earlier for earlier, later in itertools.pairwise(arrivals)]
    trial.record("longest pause in a prefill", "s", max(gaps, default=0.0))


async def pictures(trial: Trial) -> None:
    """Measure the time to first token with new images, and with the same ones again."""
    urls = [_picture(trial.rng) for _ in range(trial.plan.pictures)]
    for state, question in (("new", "What do you see?"), ("seen", "Name the main colour.")):
        reply = await trial.client.chat(question, 1, urls)
        trial.record(f"first token, {state} pictures", "s", reply.first_token_seconds)


def _picture(rng: random.Random) -> str:
    patches = Image.frombytes("RGB", (8, 8), rng.randbytes(3 * 8 * 8))
    file = io.BytesIO()
    patches.resize((512, 512), Image.Resampling.BICUBIC).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
