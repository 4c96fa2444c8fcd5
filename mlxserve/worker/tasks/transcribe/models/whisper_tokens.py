"""Whisper's output format: a timestamp, some text and a timestamp, over and over."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_audio.stt.models.whisper.decoding import get_suppress_tokens

_TIMESTAMPS_PER_SECOND = 50


class TimestampState(NamedTuple):
    """What the rules need to know of the tokens so far, as scalars that may still be lazy."""

    after_text: mx.array
    last_timestamp: mx.array
    # Whether an odd number of timestamps has come, so that the last one opened a segment.
    in_segment: mx.array


class TimestampRules:
    """The logits processor that keeps Whisper to its output format.

    It reads no token on the host, so a step can be launched before the last one has finished.
    mlx-audio's own rules compare a token's index with its time, and let time run backwards.
    """

    def __init__(self, tokenizer: Any, size: int) -> None:
        self.end: int = tokenizer.eot
        # Some conversions' tokenizers have no names for the times, which follow this token.
        self._first_timestamp: int = tokenizer.no_timestamps + 1
        self._ids = ids = mx.arange(size)
        self._is_timestamp = ids >= self._first_timestamp
        self._is_text = ids < self.end
        self._suppressed = (ids > self.end) & ~self._is_timestamp
        self._suppressed[mx.array(list(get_suppress_tokens(tokenizer)))] = True
        # A window begins near its first speech.
        too_late = ids > self._first_timestamp + _TIMESTAMPS_PER_SECOND
        self._banned_at_start = ~self._is_timestamp | too_late

    def logprobs(self, logits: mx.array, state: TimestampState | None) -> mx.array:
        """The next token's log-probabilities. `state` is None for a window's first token."""
        banned = self._banned_at_start if state is None else self._banned(state)
        scores = mx.where(banned | self._suppressed, -mx.inf, logits)
        # The likelihood of a time is spread over many tokens, which compete as one.
        split = self._first_timestamp
        timestamp_wins = mx.logsumexp(scores[split:]) > scores[:split].max()
        scores = mx.where(timestamp_wins & ~self._is_timestamp, -mx.inf, scores)
        return scores - mx.logsumexp(scores)

    def advance(self, state: TimestampState | None, token: mx.array) -> TimestampState:
        """The state after one more token."""
        is_text = token < self._first_timestamp
        if state is None:
            return TimestampState(is_text, token, ~is_text)
        last_timestamp = mx.where(is_text, state.last_timestamp, token)
        return TimestampState(is_text, last_timestamp, state.in_segment ^ ~is_text)

    def _banned(self, state: TimestampState) -> mx.array:
        """The tokens that cannot come next.

        A segment ends later than it starts, and has text between. The next one starts with a
        timestamp that is no earlier.
        """
        after_start = state.in_segment & ~state.after_text
        after_end = ~state.in_segment & ~state.after_text
        earliest = mx.where(after_start, self._ids.size, state.last_timestamp + state.after_text)
        too_early = self._is_timestamp & (self._ids < earliest)
        return mx.logical_or(too_early, self._is_text & after_end)


def split_segments(
    tokens: list[int], tokenizer: Any, duration: float, truncated: bool
) -> Iterator[tuple[float, float, list[int]]]:
    """Each segment's start, end and text tokens."""
    first_timestamp, start, count = tokenizer.no_timestamps + 1, 0.0, 0
    text: list[int] = []
    for token in tokens:
        if token < first_timestamp:
            text.append(token)
            continue
        time = (token - first_timestamp) / _TIMESTAMPS_PER_SECOND
        if text:
            yield start, time, text
            count += 1
        start, text = time, []
    # Text that the token limit cut off is transcribed again, unless it is all that there is.
    if text and not (count and truncated):
        yield start, duration, text
