"""Whisper's decode step, which gives one more token to each window in the batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlxserve.worker.tasks.transcribe.models.whisper_layers import WhisperLayers, WindowCache
from mlxserve.worker.tasks.transcribe.models.whisper_tokens import TimestampRules, TimestampState


class _Draw(NamedTuple):
    """One row's place in a step's results, which the device may still be computing."""

    tokens: mx.array
    logprobs: mx.array
    row: int


class WhisperRow:
    """One window's decoding, at one temperature."""

    def __init__(
        self,
        cache: WindowCache,
        tokenizer: Any,
        hint: list[int],
        temperature: float,
        max_tokens: int,
    ) -> None:
        prompt = list(tokenizer.sot_sequence)
        if hint:
            prompt = [tokenizer.sot_prev, *hint, *prompt]
        self.cache = cache
        self.inputs = mx.array(prompt, mx.uint32)
        self.state = TimestampState.initial()
        self.temperature = temperature
        # Each row has its own, so its text does not depend on its neighbours.
        self.random = np.random.default_rng(0)
        self.unread: _Draw | None = None
        self.tokens: list[int] = []
        self.total_logprob = 0.0
        self.no_speech_prob = mx.array(0.0)
        self.is_finished = False
        self._tokenizer = tokenizer
        self._start_index = prompt.index(tokenizer.sot)
        self._max_tokens = max_tokens

    @property
    def needs_pass(self) -> bool:
        """False if the unread token is the last that the limit allows."""
        return self.unread is None or len(self.tokens) + 1 < self._max_tokens

    def score_silence(self, layers: WhisperLayers, prompt_hidden: mx.array) -> None:
        """Set `no_speech_prob`, which the model gives at the start-of-transcript token."""
        if self._tokenizer.no_speech is not None:
            logits = layers.logits(prompt_hidden[self._start_index])
            self.no_speech_prob = mx.softmax(logits)[self._tokenizer.no_speech]

    def read(self, draw: _Draw) -> None:
        """Take a token from the device."""
        token = int(np.asarray(draw.tokens)[draw.row, 0])
        self.total_logprob += float(np.asarray(draw.logprobs)[draw.row, 0])
        if token == self._tokenizer.eot:
            self.is_finished = True
            return
        self.tokens.append(token)
        self.is_finished = len(self.tokens) == self._max_tokens


def decode_step(layers: WhisperLayers, rules: TimestampRules, rows: Sequence[WhisperRow]) -> None:
    """Launch the rows' next tokens, and only then read their last, so the device is never idle."""
    earlier = [row.unread for row in rows]
    continuing = [row for row in rows if row.needs_pass]
    if continuing:
        _launch(layers, rules, continuing)
    for row, draw in zip(rows, earlier, strict=True):
        if draw is not None:
            row.read(draw)


def _launch(layers: WhisperLayers, rules: TimestampRules, rows: list[WhisperRow]) -> None:
    hidden = layers.decode([row.inputs for row in rows], [row.cache for row in rows])
    logits = layers.logits(mx.concatenate([states[-1:] for states in hidden]))
    state = TimestampState.joined([row.state for row in rows])
    logprobs = rules.logprobs(logits, state)
    tokens = mx.argmax(_with_noise(logprobs, rows), axis=-1, keepdims=True)
    chosen = mx.take_along_axis(logprobs, tokens, axis=-1)
    state = rules.advance(state, tokens)
    for index, row in enumerate(rows):
        if row.unread is None:
            row.score_silence(layers, hidden[index])
        row.inputs, row.state = tokens[index], state.row(index)
        row.unread = _Draw(tokens, chosen, index)
    mx.async_eval(tokens, chosen, [row.no_speech_prob for row in rows])


def _with_noise(logprobs: mx.array, rows: list[WhisperRow]) -> mx.array:
    """Add the Gumbel noise that makes an argmax a sample at each row's temperature."""
    if not any(row.temperature for row in rows):
        return logprobs
    noise = np.zeros(logprobs.shape, np.float32)
    for index, row in enumerate(rows):
        if row.temperature:
            noise[index] = row.random.gumbel(size=noise.shape[1]) * row.temperature
    return logprobs + mx.array(noise)
