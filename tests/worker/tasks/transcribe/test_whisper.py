"""Whisper's decoding loop: its timestamp rules on the device, and launching ahead."""

from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from mlxserve.protocol.transcription import TranscriptionOptions
from mlxserve.settings.declared import Settings
from mlxserve.worker.tasks.transcribe.input_processor import TranscribeInputProcessor
from mlxserve.worker.tasks.transcribe.models.whisper_batch import WhisperRow
from mlxserve.worker.tasks.transcribe.models.whisper_tokens import TimestampRules, TimestampState
from mlxserve.worker.tasks.transcribe.passes import Pass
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
    rules, state = TimestampRules(TOKENIZER, SIZE), TimestampState.initial()
    for token in tokens:
        state = rules.advance(state, mx.array([[token]], mx.uint32))
    return np.exp(np.array(rules.logprobs(logits[None], state)[0]))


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


@pytest.fixture(scope="module")
def model(whisper):
    return TranscribeInputProcessor(str(whisper), Settings(), on_cpu=True).load()


@pytest.fixture(scope="module")
def features(model):
    """The encoder's output for a sentence. It is most of the work, so the tests share it."""
    audio = spoken(SENTENCE).astype(np.float32) / 32768
    encoding = Pass(model._layers.encode(model._spectrogram(audio)))
    while encoding.result is None:
        encoding.advance()
    return encoding.result


def decode(model, features, *requests):
    """Decode the window with each of these options. Each joins the batch a step after the last."""
    passes = [
        Pass(model._transcribe(features, model._layers.make_cache(features), 48_000, "en", options))
        for options in requests
    ]
    for step in range(1, 1000):
        for each in passes[:step]:
            while each.is_runnable:
                each.advance()
        if all(each.result is not None for each in passes):
            break
        model.decode_step([each.awaited_row for each in passes if each.awaited_row])
    return [each.result for each in passes]


def test_each_step_is_launched_before_the_last_token_is_read(model, features, monkeypatch):
    launched, launches_at_each_read = [], []
    async_eval, read_draw = mx.async_eval, WhisperRow.read

    def launch(tokens, *others):
        launched.append(tokens)
        async_eval(tokens, *others)

    def read(row, draw):
        assert draw.tokens is launched[len(launches_at_each_read)]
        launches_at_each_read.append(len(launched))
        read_draw(row, draw)

    monkeypatch.setattr(mx, "async_eval", launch)
    monkeypatch.setattr(WhisperRow, "read", read)
    ((segment,),) = decode(model, features, TranscriptionOptions())
    assert plain(segment.text) == plain(SENTENCE)
    # Its text, two timestamps and the end token.
    steps = len(segment.tokens) + 3
    assert launches_at_each_read == list(range(2, steps + 2))


def test_a_row_is_the_same_in_a_batch_as_alone(model, features):
    requests = [
        TranscriptionOptions(),
        TranscriptionOptions(prompt="A longer prompt, WRITTEN IN CAPITALS."),
        TranscriptionOptions(temperature=0.9),
    ]
    for options, batched in zip(requests, decode(model, features, *requests), strict=True):
        (alone,) = decode(model, features, options)
        assert [each.tokens for each in batched] == [each.tokens for each in alone]
        assert batched[0].avg_logprob == pytest.approx(alone[0].avg_logprob, abs=1e-4)
        assert batched[0].no_speech_prob == pytest.approx(alone[0].no_speech_prob, abs=1e-4)


def test_the_decoders_logits_are_the_librarys(model, features):
    tokens = mx.array([50258, 50259, 50359, 50364, 2555, 980, 505])
    expected = model._module.decoder(tokens[None], features)[0][0]
    caches = [model._layers.make_cache(features) for _ in range(2)]
    first, _ = model._layers.decode([tokens[:6], tokens[:2]], caches)
    last, rest = model._layers.decode([tokens[6:], tokens[2:]], caches)
    assert mx.allclose(model._layers.logits(mx.concatenate([first, last])), expected, atol=1e-3)
    assert mx.allclose(model._layers.logits(rest), expected[2:], atol=1e-3)
