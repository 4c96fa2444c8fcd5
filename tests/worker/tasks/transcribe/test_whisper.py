"""Whisper's decoding loop: its timestamp rules on the device, and launching ahead."""

from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from mlxserve.protocol.transcription import TranscriptionOptions
from mlxserve.settings.declared import Settings
from mlxserve.worker.tasks.transcribe.input_processor import TranscribeInputProcessor
from mlxserve.worker.tasks.transcribe.models.whisper_tokens import TimestampRules
from tests.support.speech import SENTENCE, plain, spoken

# Ids below END are text, and those from ZERO on are timestamps.
NOISE, END, ZERO, SIZE = 3, 10, 20, 100
TOKENIZER = SimpleNamespace(
    eot=END,
    no_timestamps=ZERO - 1,
    non_speech_tokens=[NOISE],
    **dict.fromkeys(["transcribe", "translate", "sot", "sot_prev", "sot_lm", "no_speech"], END + 1),
)
TEXT = set(range(END)) - {NOISE}


def probabilities(tokens, logits):
    rules, state = TimestampRules(TOKENIZER, SIZE), None
    for token in tokens:
        state = rules.advance(state, mx.array(token, mx.uint32))
    return np.exp(np.array(rules.logprobs(logits, state)))


@pytest.mark.parametrize(
    ("tokens", "allowed"),
    [
        ([], set(range(ZERO, ZERO + 51))),
        ([25], TEXT | {END}),
        ([25, 1], TEXT | {END, *range(26, SIZE)}),
        ([25, 1, 2], TEXT | {END, *range(26, SIZE)}),
        ([25, 1, 40], {END, *range(40, SIZE)}),
        ([25, 1, 40, 40], TEXT | {END}),
        ([25, 1, 40, 42, 1], TEXT | {END, *range(43, SIZE)}),
        ([25, 1, 40, SIZE - 1, 1], TEXT | {END}),
    ],
)
def test_text_lies_between_timestamps_that_never_run_backwards(tokens, allowed):
    found = probabilities(tokens, mx.where(mx.arange(SIZE) < ZERO, 10.0, 0.0))
    assert set(np.flatnonzero(found)) == allowed
    assert found.sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(("text_logit", "text_stays"), [(4.2, False), (4.4, True)])
def test_timestamps_compete_with_text_as_one(text_logit, text_stays):
    """74 timestamps with a logit of 0 weigh as much as one token with 4.3."""
    found = probabilities([25, 1], mx.where(mx.arange(SIZE) < ZERO, text_logit, 0.0))
    assert found[:ZERO].any() == text_stays


def test_each_step_is_launched_before_the_last_token_is_read(whisper, monkeypatch):
    model = TranscribeInputProcessor(str(whisper), Settings(), on_cpu=True).load()
    launched, launches_at_each_read = [], []
    async_eval, to_int = mx.async_eval, mx.array.__int__

    def launch(token, *others):
        launched.append(token)
        async_eval(token, *others)

    def read(array):
        assert array is launched[len(launches_at_each_read)]
        launches_at_each_read.append(len(launched))
        return to_int(array)

    monkeypatch.setattr(mx, "async_eval", launch)
    monkeypatch.setattr(mx.array, "__int__", read)
    audio = spoken(SENTENCE).astype(np.float32) / 32768
    work = model.recognize(audio, TranscriptionOptions(language="en"))
    with pytest.raises(StopIteration) as end:
        while True:
            next(work)
    (segment,) = end.value.value.segments
    assert plain(segment.text) == plain(SENTENCE)
    # Its text, two timestamps and the end token.
    steps = len(segment.tokens) + 3
    assert launches_at_each_read == list(range(2, steps + 2))
