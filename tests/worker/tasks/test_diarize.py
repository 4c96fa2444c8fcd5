"""The diarization task against mlx-audio's own loops, on random weights."""

from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from mlx_audio.vad.utils import load_model

from mlxserve.protocol import wire
from mlxserve.protocol.transcription import Completed, TranscriptDelta, TranscriptionOptions
from mlxserve.settings.declared import Settings
from mlxserve.worker.device import Device
from mlxserve.worker.task import Outbox
from mlxserve.worker.tasks.diarize.task import DiarizeTask
from tests.support import diarization
from tests.support.speech import RATE, chirps


def our_turns(folder, samples):
    task = DiarizeTask(SimpleNamespace(path=str(folder), settings=Settings()), Device(mx))
    task.load(None)
    outbox = Outbox(task.cancel)
    appends = [wire.AppendAudio(piece.tobytes()) for piece in np.array_split(samples, 7)]
    configure = wire.ConfigureTranscription(TranscriptionOptions())
    for command in (configure, *appends, wire.CommitAudio()):
        task.feed(0, command)
        while task.busy:
            task.step(outbox)
    events = [event for _, event in outbox.answers]
    assert isinstance(events[-1], Completed), events[-1]
    return [
        turn for event in events if isinstance(event, TranscriptDelta) for turn in event.segments
    ]


def activity(turns, seconds):
    """Who speaks in each hundredth of a second."""
    speaking = np.zeros((8, round(seconds * 100)), bool)
    for turn in turns:
        speaking[int(turn.speaker), round(turn.start * 100) : round(turn.end * 100)] = True
    return speaking


@pytest.mark.parametrize("kind", diarization.CONFIGS)
def test_the_turns_are_the_librarys(tmp_path, kind):
    seconds = 12.8
    folder, samples = diarization.build(tmp_path / "model", kind), chirps(seconds)
    audio = samples.astype(np.float32) / 32768
    model = load_model(folder, strict=True)
    if kind == "sortformer":
        chunks = [audio[start : start + 2 * RATE][:-1] for start in range(0, len(audio), 2 * RATE)]
        results = model.generate_stream(iter(chunks), spkcache_max=32, fifo_max=25)
        expected = [turn for result in results for turn in result.segments]
    else:
        expected = model.generate(audio[:-1] if kind == "offline-sortformer" else audio).segments
    turns = our_turns(folder, samples)
    assert len(expected) > 10 and len({turn.speaker for turn in expected}) > 1
    assert np.array_equal(activity(turns, seconds), activity(expected, seconds))
    # The times have not drifted past the end.
    assert max(turn.end for turn in turns) == pytest.approx(seconds, abs=0.05)


@pytest.mark.parametrize("kind", diarization.CONFIGS)
def test_a_recording_shorter_than_a_frame_has_no_turns(tmp_path, kind):
    assert our_turns(diarization.build(tmp_path / "model", kind), chirps(1)[:99]) == []
