"""Compares a whole model's log-probabilities with those that it has unchanged."""

import contextlib

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.engine.runner import ModelRunner
from mlxserve.models import seams
from mlxserve.protocol.tuning import Workload
from mlxserve.worker.jobs.verify.harness import ALTERNATIVES
from mlxserve.worker.jobs.verify.prompts import Prompts
from mlxserve.worker.jobs.verify.tolerance import number_type, tolerance_for

# Of each workload's passes, this many tokens are compared, or all that there are.
_COMPARED_TOKENS = 8
_DECODE_STEPS = 4

# [token, vocabulary], for each workload.
_Logprobs = list[NDArray[np.float32]]


class Agreement:
    """Feeds the model one text, in a pass of each workload's size, and judges as `verify` does."""

    def __init__(
        self, runner: ModelRunner, prompts: Prompts, workloads: list[Workload], kv_bits: int | None
    ) -> None:
        self._runner = runner
        sizes = {work.pass_tokens for work in workloads if work.kind != "long_attention"}
        self._passes = [[size] for size in sorted(sizes - {1}, reverse=True)]
        self._passes.append([1] * _DECODE_STEPS)
        self._text = prompts.new(sum(map(sum, self._passes)))
        with runner.optimizer.suspended():
            self._expected = self._logprobs(self._passes)
            # The same tokens in passes of other sizes, which round differently.
            halves = [[sum(one) // 2, sum(one) - sum(one) // 2] for one in self._passes]
            noise = self._error(self._logprobs(halves))
        on_gpu = mx.default_device() == mx.gpu
        computes_in = number_type(runner.model.language_model, runner.traits.dtype, on_gpu)
        self._tolerance = tolerance_for(computes_in, kv_bits, noise)

    def fault(self) -> str | None:
        """How the model, as it runs now, differs from the unchanged one, if it does."""
        error = self._error(self._logprobs(self._passes))
        if error <= self._tolerance:
            return None
        return f"its log-probabilities are off by {error:.1e}, and {self._tolerance:.1e} is allowed"

    def _error(self, actual: _Logprobs) -> float:
        """The mean difference among the likeliest tokens, in the workload where it is largest."""
        errors = []
        for expected, own in zip(self._expected, actual, strict=True):
            likeliest = np.argpartition(expected, -ALTERNATIVES)[:, -ALTERNATIVES:]
            errors.append(np.abs(np.take_along_axis(expected - own, likeliest, 1)).mean())
        # Unlike Python's, NumPy's maximum keeps a NaN.
        return float(np.max(errors))

    def _logprobs(self, passes: list[list[int]]) -> _Logprobs:
        cache = self._runner.new_caches()[0]
        start = 0
        results = []
        for sizes in passes:
            logits = []
            for size in sizes:
                tokens = mx.array([self._text[start : start + size]])
                start += size
                with self._only_last_logits(size):
                    logits.append(self._runner.forward(cache, tokens).logits[0, -_COMPARED_TOKENS:])
                mx.eval(logits[-1], cache.arrays())
            last = mx.concatenate(logits)[-_COMPARED_TOKENS:].astype(mx.float32)
            results.append(np.array(last - mx.logsumexp(last, axis=1, keepdims=True)))
        return results

    def _only_last_logits(self, size: int) -> contextlib.AbstractContextManager[None]:
        """A long pass's logits would take gigabytes."""
        if size <= _COMPARED_TOKENS or self._runner.traits.unpacked_because:
            return contextlib.nullcontext()
        final_norm = seams.find_layers(self._runner.model.language_model, [-1])[-1]
        return seams.logits_only_at(final_norm, list(range(size - _COMPARED_TOKENS, size)))
