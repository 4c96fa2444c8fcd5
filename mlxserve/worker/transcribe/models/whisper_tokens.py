"""The form of Whisper's output: a time, some text and a time, over and over."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from mlx_audio.stt.models.whisper.decoding import get_suppress_tokens
from numpy.typing import NDArray

_TICKS_A_SECOND = 50


class Grammar:
    """mlx-audio's own rules compare a token's index with its time, and let time run backwards."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self.end: int = tokenizer.eot
        # Some conversions' tokenizers have no names for the times, which follow this token.
        self._zero: int = tokenizer.no_timestamps + 1
        self._never = np.zeros(size, bool)
        self._never[list(get_suppress_tokens(tokenizer))] = True
        self._never[self.end + 1 : self._zero] = True

    def logprobs(self, logits: NDArray[np.float32], tokens: list[int]) -> NDArray[np.float32]:
        zero, banned = self._zero, self._never.copy()
        times = [token for token in tokens if token >= zero]
        if not tokens:
            # A window begins near its first speech.
            banned[:zero] = banned[zero + _TICKS_A_SECOND + 1 :] = True
        elif tokens[-1] < zero:
            banned[zero : times[-1] + 1] = True
        elif len(times) % 2:
            banned[zero:] = True
        else:
            banned[: self.end] = banned[zero : times[-1]] = True
        scores: NDArray[np.float32] = np.where(banned, np.float32(-np.inf), logits)
        # The likelihood of a time is spread over many tokens, which compete as one.
        if _log_total(scores[zero:]) > scores[:zero].max():
            scores[:zero] = -np.inf
        return scores - np.float32(_log_total(scores))


def _log_total(scores: NDArray[np.float32]) -> float:
    peak = float(scores.max())
    return peak + float(np.log(np.exp(scores - peak).sum())) if peak > -np.inf else peak


def split_segments(
    tokens: list[int], tokenizer: Any, duration: float, cut_off: bool
) -> Iterator[tuple[float, float, list[int]]]:
    """Each segment's start, end and text tokens."""
    zero, start, count = tokenizer.no_timestamps + 1, 0.0, 0
    text: list[int] = []
    for token in tokens:
        if token < zero:
            text.append(token)
            continue
        time = (token - zero) / _TICKS_A_SECOND
        if text:
            yield start, time, text
            count += 1
        start, text = time, []
    # Text that the token limit cut off is heard again, unless it is all that there is.
    if text and not (count and cut_off):
        yield start, duration, text
