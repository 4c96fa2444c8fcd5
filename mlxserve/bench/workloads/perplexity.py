"""The workload that shows what a setting such as --kv-bits costs in quality."""

import math
import statistics
from pydoc_data.topics import topics

from mlxserve.bench.trial import Trial

# Real prose that every installation has: sections of Python's language reference.
_TOPICS = ("objects", "execmodel", "exceptions", "types")
_CHARACTERS_PER_TOKEN = 4


async def perplexity(trial: Trial) -> None:
    """Measure the model's perplexity on a text of about --prompt-tokens."""
    text = " ".join(word for topic in _TOPICS for word in topics[topic].split())
    prompt = text[: _CHARACTERS_PER_TOKEN * trial.plan.prompt_tokens]
    body = {"prompt": prompt, "max_tokens": 1, "echo": True, "logprobs": 0}
    reply = await trial.client.post("/v1/completions", body)
    # The first token has no log-probability, and those after the prompt are the model's own.
    num_prompt_tokens = reply["usage"]["prompt_tokens"]
    logprobs = reply["choices"][0]["logprobs"]["token_logprobs"][1:num_prompt_tokens]
    trial.record("perplexity", "ppl", math.exp(-statistics.fmean(logprobs)))
