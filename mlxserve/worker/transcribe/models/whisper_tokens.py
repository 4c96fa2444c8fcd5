"""Whisper's output format: a timestamp, some text and a timestamp, over and over."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from mlx_audio.stt.models.whisper.decoding import get_suppress_tokens
from numpy.typing import NDArray

_TIMESTAMPS_PER_SECOND = 50


class TimestampRules:
    """The logits processor that keeps Whisper to its output format.

    mlx-audio's own rules compare a token's index with its time, and let time run backwards.
    """

    def __init__(self, tokenizer: Any, size: int) -> None:
        self.end: int = tokenizer.eot
        # Some conversions' tokenizers have no names for the times, which follow this token.
        self._first_timestamp: int = tokenizer.no_timestamps + 1
        self._suppressed = np.zeros(size, bool)
        self._suppressed[list(get_suppress_tokens(tokenizer))] = True
        self._suppressed[self.end + 1 : self._first_timestamp] = True

    def logprobs(self, logits: NDArray[np.float32], tokens: list[int]) -> NDArray[np.float32]:
        first_timestamp, banned = self._first_timestamp, self._suppressed.copy()
        times = [token for token in tokens if token >= first_timestamp]
        if not tokens:
            # A window begins near its first speech.
            banned[:first_timestamp] = banned[first_timestamp + _TIMESTAMPS_PER_SECOND + 1 :] = True
        elif tokens[-1] < first_timestamp:
            banned[first_timestamp : times[-1] + 1] = True
        elif len(times) % 2:
            banned[first_timestamp:] = True
        else:
            banned[: self.end] = banned[first_timestamp : times[-1]] = True
        scores: NDArray[np.float32] = np.where(banned, np.float32(-np.inf), logits)
        # The likelihood of a time is spread over many tokens, which compete as one.
        if _log_total(scores[first_timestamp:]) > scores[:first_timestamp].max():
            scores[:first_timestamp] = -np.inf
        return scores - np.float32(_log_total(scores))


def _log_total(scores: NDArray[np.float32]) -> float:
    peak = float(scores.max())
    return peak + float(np.log(np.exp(scores - peak).sum())) if peak > -np.inf else peak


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
