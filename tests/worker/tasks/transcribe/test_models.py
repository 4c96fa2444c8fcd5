"""The speech adapters against mlx-audio's own `generate`."""

import gc

import mlx.core as mx
import numpy as np
import pytest
from mlx_audio.stt.utils import load_model

from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.transcription import Completed, TranscriptDelta, TranscriptionOptions
from mlxserve.settings.declared import Settings
from mlxserve.worker.tasks.transcribe.commits import CommitQueue
from mlxserve.worker.tasks.transcribe.input_processor import TranscribeInputProcessor
from mlxserve.worker.tasks.transcribe.streaming import FRAME, LOOKAHEAD
from tests.support import checkpoints
from tests.support.speech import chirps


def loaded(folder, **settings):
    return TranscribeInputProcessor(str(folder), Settings(**settings), on_cpu=True).load()


def floats(samples):
    return samples.astype(np.float32) / 32768


def run_to_end(work):
    while True:
        try:
            next(work)
        except StopIteration as end:
            return end.value


@pytest.fixture(scope="module")
def voxtral(models):
    return loaded(models / "voxtral")


@pytest.mark.parametrize("seconds", [0.3, 8.1])
def test_voxtrals_tokens_are_the_offline_ones(models, voxtral, seconds):
    """The longer audio outlasts both windows."""
    audio = floats(chirps(seconds))
    reference = load_model(models / "voxtral", strict=True)
    reference.config.eos_token_id = -1
    expected = reference.generate(audio).text
    queue, events = CommitQueue(voxtral.decoder(TranscriptionOptions(live=True))), []
    for piece in np.array_split(audio, 7):
        queue.append(piece)
    queue.commit()
    while queue.has_work():
        events += queue.step()
    assert "".join(event.text for event in events if isinstance(event, TranscriptDelta)) == expected
    assert events[-1] == Completed(0, None)
    assert len(set(expected.split())) > (1 if seconds < 1 else 4)


def test_voxtral_holds_no_more_after_many_windows_than_after_one(voxtral):
    def held_after(frames):
        for _ in range(frames):
            stream.step(floats(chirps(0.1))[:FRAME])
        gc.collect()
        mx.synchronize()
        return mx.get_active_memory(), len(stream._mel._buf)

    stream = voxtral.stream()
    stream.step(np.zeros(FRAME + LOOKAHEAD, np.float32))
    assert held_after(120) == pytest.approx(held_after(300), abs=4096)


def test_another_family_goes_through_its_own_generate(models):
    audio = floats(chirps(3))
    reference = load_model(models / "parakeet", strict=True).generate(
        mx.array(audio), dtype=mx.float32
    )
    encoding = loaded(models / "parakeet").encode(audio, TranscriptionOptions(words=True))
    segments = run_to_end(run_to_end(encoding).decoding)
    assert "".join(segment.text for segment in segments).strip() == reference.text != ""
    assert [word.word for segment in segments for word in segment.words] == reference.text.split()


def test_a_checkpoint_that_lacks_a_layer_is_not_loaded_in_silence(models, tmp_path):
    folder = checkpoints.copy(models / "parakeet", tmp_path / "model")
    weights = mx.load(str(models / "parakeet" / "model.safetensors"))
    name, _ = weights.popitem()
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    with pytest.raises(ServeError, match=name):
        loaded(folder)
