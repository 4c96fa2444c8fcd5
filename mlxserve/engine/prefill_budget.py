"""Sizes prefill chunks by time, from a cost that is fitted to this device.

A pass costs a fixed time, mostly for reading the weights, plus a time for each token. Chunks so
short that the fixed part dominates would make a prompt many times slower.
"""

import math
import statistics
from collections import deque
from typing import NamedTuple

# How long a step with prefill may take. Alone, it is only so long that cancellations and new
# requests are soon noticed. It is a little over two seconds, because chunks round down to tiles.
ALONE_SECONDS = 2.2
# Beside streams, a step may always take this long, since nobody notices so short a pause.
SHARED_SECONDS = 0.15
# It never takes longer than this, or than so many plain decode steps if those take longer.
MAX_PAUSE_SECONDS = 0.5
MAX_PAUSE_STEPS = 5
# Within those bounds, it is long enough that streams add only this share to the prompt's time.
_STREAMS_SHARE = 0.25

MIN_TOKENS = 16
# For a device, or a length of context, whose cost is not known yet.
FIRST_TOKENS = 128
# macOS kills a long command buffer, so a chunk is bounded however fast the device is.
MAX_TOKENS = 2048
# Attention without a fused kernel holds a score for each pair of a new token and an earlier one.
MAX_PAIRS = 2**25
# Metal's matrix kernels work on tiles, and a partly filled tile costs as much as a full one.
_TILE = 64
_SMALL_STEP = 8
_SAMPLES = 5
# Two passes tell the fixed time from the rest if one has this many times the other's tokens.
_CONTRAST = 1.5


class _Pass(NamedTuple):
    tokens: int
    seconds: float
    context: int


class PrefillBudget:
    """A model of what a prefill pass costs, and the chunk sizes that follow from it."""

    def __init__(self) -> None:
        # A tuning may set another.
        self.max_tokens = MAX_TOKENS
        # The latest pass of each size, in powers of two.
        self._passes: dict[int, _Pass] = {}
        # Estimates of the fixed time, each from two passes of different sizes.
        self._intercepts: deque[float] = deque(maxlen=_SAMPLES)
        self._decode_steps: deque[float] = deque(maxlen=_SAMPLES)
        # The latest passes that say something about the time for each token.
        self._informative: deque[_Pass] = deque(maxlen=3)

    def record(self, tokens: int, seconds: float, context: int = 0) -> None:
        """Learn from a prefill pass, which followed this many cached tokens."""
        latest = _Pass(tokens, max(seconds, 1e-9), context)
        other = self._comparable(tokens, context)
        if other:
            short, long = sorted((other, latest))
            if short.seconds < long.seconds:
                slope = (long.seconds - short.seconds) / (long.tokens - short.tokens)
                self._intercepts.append(max(short.seconds - slope * short.tokens, 0))
        self._passes[tokens.bit_length()] = latest
        # A pass that is mostly fixed cost says little about the rest.
        if not self._reference or tokens >= self._reference.tokens or seconds > 2 * self._fixed:
            self._informative.append(latest)

    def record_decode_step(self, seconds: float) -> None:
        self._decode_steps.append(seconds)

    def seconds(self, tokens: int) -> float:
        """The expected time of a pass."""
        if not self._reference:
            return math.inf
        return self._fixed + tokens * self._per_token

    def shared_seconds(self, shares_pass: bool = True) -> float:
        """The time for a pass with prefill, while streams are waiting for their next token.

        Unless it `shares_pass` with their tokens, a decode pass follows it.
        """
        if not self._reference:
            return SHARED_SECONDS
        decode_seconds_after = 0.0 if shares_pass else self._decode_step
        min_tokens = _tiled_up(
            (self._fixed + decode_seconds_after) / _STREAMS_SHARE / self._per_token
        )
        tokens, context = max(min_tokens, self.chunk_size(SHARED_SECONDS)), self._reference.context
        if not self._intercepts and tokens < _TILE and not self._comparable(tokens, context):
            # The fixed time is only a guess until a pass of another size has been seen.
            min_tokens = _tiled_up(tokens * _CONTRAST)
        pause = max(MAX_PAUSE_SECONDS, MAX_PAUSE_STEPS * self._decode_step)
        return min(
            max(self.seconds(min_tokens), SHARED_SECONDS),
            pause - decode_seconds_after,
            ALONE_SECONDS,
        )

    def tokens_for_a_pass(self) -> int:
        """How many tokens take as long as a pass's fixed time."""
        if not self._reference:
            return FIRST_TOKENS
        return math.ceil(self._fixed / self._per_token)

    def chunk_size(self, seconds: float) -> int:
        """The most tokens that a pass of this length can take."""
        if not self._reference:
            return FIRST_TOKENS
        fitted = (seconds - self._fixed) / self._per_token + 1e-6
        # Well beyond the measured size the fit is not trusted: time may grow in proportion.
        measured = self._reference
        trusted = measured.tokens * max(seconds / measured.seconds, 2)
        return tiled(int(min(fitted, trusted, self.max_tokens)))

    def is_measured_at(self, context: int) -> bool:
        """Whether the cost is known for so long a context. Attention makes a longer one slower."""
        known = self._reference
        return known is not None and context <= 2 * (known.context + MAX_TOKENS)

    def _comparable(self, tokens: int, context: int) -> _Pass | None:
        """The pass that differs most in size, if enough, among those after a similar context."""
        best = None
        best_contrast = _CONTRAST
        for other in self._passes.values():
            short, long = sorted([other, _Pass(tokens, 0.0, context)])
            is_alike = abs(short.context - long.context) <= MAX_TOKENS + context // 4
            # Further on, the short one's attention is slower, which would pass for fixed time.
            is_further = short.context > long.context + long.tokens // 2
            if is_alike and not is_further and long.tokens / short.tokens >= best_contrast:
                best, best_contrast = other, long.tokens / short.tokens
        return best

    @property
    def _reference(self) -> _Pass | None:
        return self._informative[-1] if self._informative else None

    @property
    def _decode_step(self) -> float:
        return statistics.median_low(self._decode_steps or [0.0])

    @property
    def _fixed(self) -> float:
        """A pass's fixed time: the noisy fit, kept between a decode step and the quickest pass."""
        fitted = max(statistics.median_low(self._intercepts or [0.0]), self._decode_step)
        return min([fitted, *(seen.seconds for seen in self._passes.values())])

    @property
    def _per_token(self) -> float:
        """A token's time. Tokens count for at least half of a pass, which bounds a bad fit."""
        fixed, latest = self._fixed, self._informative[-1]
        alike = (seen for seen in self._informative if 2 * seen.tokens >= latest.tokens)
        # The slowest counts, since a chunk that is too long is a pause that someone sees.
        return max(max(took - fixed, took / 2) / tokens for tokens, took, _ in alike)


def bounded(count: int, context: int, max_pairs: int = MAX_PAIRS) -> int:
    """A chunk's size, cut so that attention holds no more than this many scores for each head."""
    return min(count, max(MIN_TOKENS, max_pairs // (context + count)))


def tiled(tokens: int) -> int:
    """A chunk size, rounded down to whole tiles if it is long enough."""
    return max(tokens - tokens % _unit(tokens), MIN_TOKENS)


def _tiled_up(tokens: float) -> int:
    return math.ceil(tokens / _unit(tokens)) * _unit(tokens)


def _unit(tokens: float) -> int:
    """Below two tiles, rounding to whole ones would change a chunk's time too much."""
    return _TILE if tokens >= 2 * _TILE else _SMALL_STEP
