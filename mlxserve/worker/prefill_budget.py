"""Sizes prefill chunks by time, from the rate measured on this device."""

import time

from mlxserve.worker.generate.sequence import Sequence

# How long prefill may hold the engine: briefly while streams wait for their next token, and
# otherwise only so long that cancellations and new requests are soon noticed.
SHARED_SECONDS = 0.15
ALONE_SECONDS = 2.0

MIN_TOKENS = 16
FIRST_TOKENS = 128
# macOS kills a long command buffer, and attention without a fused kernel allocates a score for
# each pair of a new token and an earlier one. So both are bounded, however fast the device is.
MAX_TOKENS = 2048
MAX_PAIRS = 2**25


class PrefillBudget:
    def __init__(self) -> None:
        self._rate: float | None = None

    def allowance(self, running: list[Sequence]) -> float:
        """Short prompts that come together start together, which saves a step for each."""
        ready = [each for each in running if not each.to_prefill]
        soon = sum(each.to_prefill for each in running) <= self.chunk_size(ALONE_SECONDS)
        waits = ready and (not soon or any(each.launched for each in ready))
        return SHARED_SECONDS if waits else ALONE_SECONDS

    def gathers(self, running: list[Sequence]) -> bool:
        """Whether to look for prompts that came during a prefill, before decoding begins."""
        began = min((each.admitted_at for each in running), default=0.0)
        fresh = time.perf_counter() - began < ALONE_SECONDS
        idle = not any(each.launched for each in running)
        return fresh and idle and self.allowance(running) == ALONE_SECONDS

    def chunk_size(self, seconds: float) -> int:
        size = FIRST_TOKENS if self._rate is None else int(self._rate * seconds)
        return max(MIN_TOKENS, min(size, MAX_TOKENS))

    def record(self, tokens: int, seconds: float) -> None:
        rate = tokens / max(seconds, 1e-9)
        # A short chunk is mostly fixed cost: it can show that the device is faster, not slower.
        if self._rate is None or rate > self._rate or seconds > SHARED_SECONDS:
            self._rate = rate


def bounded(count: int, context: int) -> int:
    return min(count, max(MIN_TOKENS, MAX_PAIRS // (context + count)))
