"""How far the engine may be from the reference. docs/commands.md has the measurements."""

import os
from typing import Any

import mlx.core as mx
import numpy as np

from mlxserve.models.arrays import arrays_in, dtype_name
from mlxserve.worker.jobs.verify.harness import ALTERNATIVES
from mlxserve.worker.jobs.verify.prompts import Prompts
from mlxserve.worker.jobs.verify.reference import Reference

# In nats, coarsest first. TF32 multiplies with as many bits as float16 has.
_BY_TYPE = {"bfloat16": 0.15, "float16": 0.03, "tf32": 0.03, "float32": 0.001}
# Rounding can change a quantized key, whatever the type.
_BY_KV_BITS = {8: 0.03, 4: 0.35}
# Some models amplify rounding, as when it changes the choice of experts. They may be this many
# times as far from the library as it is from itself, up to a multiple of their type's tolerance.
_NOISE_FACTOR = 4
_MAX_WIDENING = 4
# So few tokens a pass that a GPU uses its kernels for decoding, and not those for prefill.
_NOISE_CHUNK = 5


def number_type(module: Any, logits_type: str, on_gpu: bool) -> str:
    """The coarsest type that the model computes in. Logits can be wider than the layers."""
    present = {logits_type, *map(dtype_name, arrays_in(module.parameters()))}
    if on_gpu and os.environ.get("MLX_ENABLE_TF32") != "0":
        present.add("tf32")
    return next(name for name in _BY_TYPE if name in present)


def measure_noise(reference: Reference, prompts: Prompts, reply_tokens: int) -> float:
    """The library's error against itself, between a prefill in one pass and one in many."""
    text = prompts.new(len(prompts.short[-1]) + reply_tokens)
    prompt, reply = text[:-reply_tokens], text[-reply_tokens:]
    whole = reference.expected(prompt, reply).logprobs
    chunked = reference.compute({"input_ids": mx.array([prompt])}, reply, _NOISE_CHUNK).logprobs
    likeliest = np.argpartition(whole, -ALTERNATIVES)[:, -ALTERNATIVES:]
    difference = np.take_along_axis(whole, likeliest, 1) - np.take_along_axis(chunked, likeliest, 1)
    return float(np.nan_to_num(np.abs(difference), posinf=0).mean())


def tolerance_for(number_type: str, kv_bits: int | None, noise: float) -> float:
    """The most that a reply's mean difference in log-probability may be."""
    base = _BY_TYPE[number_type]
    if kv_bits:
        base += _BY_KV_BITS[kv_bits]
    return min(max(base, _NOISE_FACTOR * noise), _MAX_WIDENING * base)
