"""Which windows share the decoder's passes, on the real task with a fake model."""

from types import SimpleNamespace

import numpy as np
import pytest

from mlxserve.protocol import wire
from mlxserve.protocol.transcription import (
    RATE,
    Completed,
    Segment,
    TranscriptDelta,
    TranscriptionOptions,
)
from mlxserve.settings.declared import Settings
from mlxserve.worker.task import Outbox
from mlxserve.worker.tasks.transcribe import task as task_module
from mlxserve.worker.tasks.transcribe.models.whisper_layers import window_bytes
from mlxserve.worker.tasks.transcribe.windowed import EncodedWindow, WindowedDecoder
from tests.worker.tasks.transcribe.test_commits import FakeRecognizer, spoken, words_in

GB = 2**30


class FakeModel(FakeRecognizer):
    """Takes a pass for each word. `log` has "encode" for each window, and each pass's rows."""

    dtype = "float32"

    def __init__(self, window_bytes):
        self.window_bytes, self.log = window_bytes, []

    def decoder(self, options):
        return WindowedDecoder(self, self, options)

    def encode(self, samples, options, prior):
        self.log.append("encode")
        yield
        return EncodedWindow("en", self.decode(samples, options))

    def decode(self, samples, options):
        words = words_in(samples)
        yield SimpleNamespace(is_finished=False, left=len(words), name=options.prompt)
        return [Segment(at / RATE, at / RATE + 0.5, word) for at, word in words]

    def decode_step(self, rows):
        self.log.append([row.name for row in rows])
        for row in rows:
            row.left -= 1
            row.is_finished = row.left <= 0

    @property
    def passes(self):
        return [entry for entry in self.log if entry != "encode"]


class Worker:
    def __init__(self, window_bytes=1, memory_limit=16 * GB):
        self.model = FakeModel(window_bytes)
        inputs = SimpleNamespace(load=lambda: self.model, validate=lambda options: options)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(task_module, "TranscribeInputProcessor", lambda *_: inputs)
            command = SimpleNamespace(path="", settings=Settings(memory_limit=memory_limit))
            self.task = task_module.TranscribeTask(command, SimpleNamespace(is_cpu=True, name=""))
        self.task.load(None)
        self.outbox = Outbox(self.task.cancel)

    def send(self, name, num_words, **options):
        audio = np.concatenate([spoken(number) for number in range(num_words)])
        configure = wire.ConfigureTranscription(TranscriptionOptions(prompt=name, **options))
        append = wire.AppendAudio((audio * 32768).astype("<i2").tobytes())
        for command in (configure, append, wire.CommitAudio()):
            self.task.feed(name, command)

    def run(self, until=lambda: False):
        while self.task.busy and not until():
            self.task.step(self.outbox)

    def events(self, name, kind):
        return [e for to, e in self.outbox.answers if to == name and isinstance(e, kind)]

    def words(self, name):
        return "".join(event.text for event in self.events(name, TranscriptDelta)).split()


def numbered(count):
    return [f"w{number}" for number in range(count)]


def test_a_files_windows_share_passes_and_keep_their_order():
    together, alone = Worker(), Worker(window_bytes=16 * GB)
    for worker in (together, alone):
        worker.send("file", 290)
        worker.run()
        assert worker.words("file") == numbered(290)
    assert together.events("file", TranscriptDelta) == alone.events("file", TranscriptDelta)
    assert len(alone.model.passes) == 290
    assert len(together.model.passes) <= 36


def test_requests_share_passes():
    worker = Worker()
    for name in "abc":
        worker.send(name, 10)
    worker.run()
    assert worker.model.passes == [["a", "b", "c"]] * 10


@pytest.mark.parametrize(
    ("layers", "width", "memory_gb", "windows"),
    [(32, 1280, 11, 2), (32, 1280, 96, 6), (4, 1280, 11, 16), (32, 1280, 4, 1)],
    ids=["large-v3 on 16 GB", "large-v3 on 128 GB", "turbo", "large-v3 with no room"],
)
def test_the_batch_keeps_to_its_share_of_memory(layers, width, memory_gb, windows):
    dims = SimpleNamespace(
        n_text_layer=layers,
        n_text_state=width,
        n_audio_state=width,
        n_audio_ctx=1500,
        n_text_ctx=448,
    )
    worker = Worker(window_bytes(dims, SimpleNamespace(size=2)), memory_gb * GB)
    for name in "ab":
        worker.send(name, 330)
    worker.run()
    assert max(map(len, worker.model.passes)) == windows
    assert worker.words("a") == worker.words("b") == numbered(330)


def test_a_live_commit_goes_first_even_when_the_batch_is_full():
    worker = Worker(window_bytes=GB // 2)
    worker.send("file", 200)
    worker.run(until=lambda: worker.model.passes)
    worker.model.log.clear()
    worker.send("live", 3, live=True)
    worker.run(until=lambda: worker.events("live", Completed))
    assert worker.model.log == ["encode", ["live"], ["live"], ["live"]]
    worker.run()
    assert worker.words("file") == numbered(200)


def test_a_short_file_does_not_wait_for_a_long_ones_encoders():
    worker = Worker()
    worker.send("long", 290)
    worker.send("short", 3)
    worker.run(until=lambda: worker.events("short", Completed))
    assert worker.model.log == ["encode", "encode", *[["long", "short"]] * 3]


def test_a_stream_gets_its_first_text_after_one_window():
    worker = Worker()
    worker.send("file", 290, early_text=True)
    worker.run(until=lambda: worker.words("file"))
    assert worker.model.log.count("encode") == 1
    worker.run()
    assert worker.words("file") == numbered(290)
    assert len(worker.model.passes) <= 72


def test_a_cancelled_request_leaves_the_batch():
    worker = Worker()
    worker.send("gone", 100)
    worker.send("stays", 100)
    worker.run(until=lambda: worker.model.passes)
    worker.task.cancel("gone")
    worker.run()
    assert all("gone" not in rows for rows in worker.model.passes[1:])
    assert worker.words("stays") == numbered(100)


def test_no_window_spans_a_cut():
    worker, word = Worker(), len(spoken(0))
    worker.send("file", 50, cuts=[2 * word, 3 * word, 45 * word, 50 * word])
    worker.run()
    counts = [len(event.segments) for event in worker.events("file", TranscriptDelta)]
    assert (counts[:2], sum(counts[2:4]), counts[4:]) == ([2, 1], 42, [5])
