"""Reference results from mlx-lm's own loop: one sequence, in float32, on its own KV cache."""

import functools

import mlx.core as mx
import numpy as np
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

# Float32 rounding stays under a tenth of this. A wrong position or key is a hundred times over.
TOLERANCE = 5e-4


@functools.cache
def plain_model(folder, float32=True):
    model, _ = load_model(folder)
    if float32:
        model.set_dtype(mx.float32)
    return model


def logprobs(folder, prompt, reply, float32=True):
    """The log-probabilities, as [reply position, vocabulary], when the reply is forced."""
    return logprobs_of(plain_model(folder, float32), prompt, reply)


def logprobs_of(model, prompt, reply):
    forced = iter([*reply, 0])
    steps = generate_step(
        mx.array(prompt),
        model,
        max_tokens=len(reply),
        sampler=lambda _: mx.array([next(forced)]),
    )
    return np.array([row.tolist() for _, row in steps])


def greedy(folder, prompt, count):
    """The first tokens of the reference's greedy reply."""
    steps = generate_step(mx.array(prompt), plain_model(folder), max_tokens=count)
    return [token for token, _ in steps]


def error(folder, prompt, reply, scored):
    """The largest difference from the reference, given each step's (token, logprob) pairs."""
    return difference(logprobs(folder, prompt, reply), scored)


def difference(expected, scored):
    pairs = zip(expected, scored, strict=True)
    return max(abs(row[token] - value) for row, step in pairs for token, value in step)
