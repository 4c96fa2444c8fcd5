"""Whisper's output format: a timestamp, some text and a timestamp, over and over."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_audio.stt.models.whisper.decoding import get_suppress_tokens

_TIMESTAMPS_PER_SECOND = 50


class TimestampState(NamedTuple):
    """What the rules need to know of each row's tokens, in columns that may still be lazy."""

    after_text: mx.array
    # Zero until the first token, which is a timestamp.
    last_timestamp: mx.array
    # Whether an odd number of timestamps has come, so that the last one opened a segment.
    in_segment: mx.array

    @classmethod
    def initial(cls) -> "TimestampState":
        """The state of one row that has no tokens."""
        return cls(mx.array([[False]]), mx.array([[0]], mx.uint32), mx.array([[False]]))

    @classmethod
    def joined(cls, states: list["TimestampState"]) -> "TimestampState":
        return cls(*(mx.concatenate(list(column)) for column in zip(*states, strict=True)))

    def row(self, index: int) -> "TimestampState":
        return TimestampState(*(column[index : index + 1] for column in self))


class TimestampRules:
    """The logits processor that keeps Whisper to its output format.

    It reads no token on the host, so a step can be launched before the last one has finished.
    mlx-audio's own rules compare a token's index with its time, and let time run backwards.
    """

    def __init__(self, tokenizer: Any, size: int) -> None:
        self.end: int = tokenizer.eot
        # Some conversions' tokenizers have no names for the times, which follow this token.
        self._first_timestamp: int = tokenizer.no_timestamps + 1
        self._timestamps = mx.arange(self._first_timestamp, size)
        others = mx.arange(self._first_timestamp)
        self._is_text = others < self.end
        self._suppressed = others > self.end
        self._suppressed[mx.array(list(get_suppress_tokens(tokenizer)))] = True
        # A window begins near its first speech.
        self._latest_start = self._first_timestamp + _TIMESTAMPS_PER_SECOND

    def logprobs(self, logits: mx.array, state: TimestampState) -> mx.array:
        """Each row's log-probabilities for its next token.

        A segment ends later than it starts, and has text between. The next one starts with a
        timestamp that is no earlier.
        """
        at_start = state.last_timestamp == 0
        after_start = state.in_segment & ~state.after_text
        after_end = ~state.in_segment & ~state.after_text

        too_early = self._timestamps < state.last_timestamp + state.after_text
        too_late = at_start & (self._timestamps > self._latest_start)
        times = logits[:, self._first_timestamp :]
        times = mx.where(after_start | too_early | too_late, -mx.inf, times)
        others = logits[:, : self._first_timestamp]
        others = mx.where(self._suppressed | (self._is_text & after_end), -mx.inf, others)

        # The likelihood of a time is spread over many tokens, which compete as one.
        time_wins = mx.logsumexp(times, -1, keepdims=True) > others.max(-1, keepdims=True)
        others = mx.where(at_start | time_wins, -mx.inf, others)
        scores = mx.concatenate([others, times], -1)
        return scores - mx.logsumexp(scores, -1, keepdims=True)

    def advance(self, state: TimestampState, tokens: mx.array) -> TimestampState:
        """The state after one more column of tokens."""
        is_text = tokens < self._first_timestamp
        last_timestamp = mx.where(is_text, state.last_timestamp, tokens)
        return TimestampState(is_text, last_timestamp, state.in_segment ^ ~is_text)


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
