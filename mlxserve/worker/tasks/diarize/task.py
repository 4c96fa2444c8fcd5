"""Diarization as a task. It takes audio as a speech model does, and answers with turns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from mlx_audio.vad.utils import load_model
from mlx_lm.utils import dequantize_model

from mlxserve.hub.checkpoint.memory import estimate_memory
from mlxserve.models.checkpoint import inspect
from mlxserve.models.loading import load_weights
from mlxserve.protocol import wire
from mlxserve.protocol.link import Link
from mlxserve.protocol.request import Sampling
from mlxserve.protocol.transcription import SAMPLE_BYTES, Completed, Progress, TranscriptDelta
from mlxserve.worker.device import Device
from mlxserve.worker.task import Outbox, Task, unsupported
from mlxserve.worker.tasks.diarize.streams import STREAMS, DiarizationStream


@dataclass
class _Recording:
    """One request's state, and the audio that its model has not had yet."""

    stream: DiarizationStream
    pcm: bytearray = field(default_factory=bytearray)
    is_committed: bool = False
    num_received: int = 0
    num_reported: int = 0

    @property
    def has_chunk(self) -> bool:
        return self.is_committed or len(self.pcm) > self.stream.chunk_samples * SAMPLE_BYTES

    @property
    def has_work(self) -> bool:
        return self.has_chunk or self.num_reported < self.num_received


class DiarizeTask(Task[None]):
    """Serves a diarization model. Each step is one chunk, and the recordings take turns."""

    def __init__(self, command: wire.Open, device: Device) -> None:
        settings = command.settings
        self._trusted = settings.trust_remote_code
        self._checkpoint = inspect(Path(command.path), self._trusted)
        self._family = self._checkpoint.family
        self._memory = estimate_memory(self._checkpoint, settings, device.is_cpu)
        self._device = device
        # In round-robin order.
        self._recordings: dict[int, _Recording] = {}

    def describe(self) -> wire.Opened:
        return wire.Opened(self._memory.weight_bytes, None, None, Sampling(), takes_token_ids=False)

    def query(self, command: wire.Command) -> wire.Answer:
        if isinstance(command, wire.CheckTranscription):
            return wire.Accepted()
        raise unsupported(command)

    def load(self, link: Link) -> wire.Loaded:
        def build(folder: Path, **_: Any) -> Any:
            # Without these it would skip missing layers, and guess the family from the folder.
            return load_model(
                folder, lazy=True, strict=True, model_type=self._family, model_name_parts=[""]
            )

        self._module = load_weights(
            self._checkpoint, self._memory.float32, self._trusted, build, dequantize_model
        )
        dtype = str(self._module.dtype).removeprefix("mlx.core.")
        return wire.Loaded(self._device.name, dtype, "its requests take turns")

    def feed(self, channel: int, command: wire.Command) -> None:
        recording = self._recordings.get(channel)
        match command:
            case wire.ConfigureTranscription():
                self._recordings[channel] = _Recording(STREAMS[self._family](self._module))
            case wire.AppendAudio(pcm) if recording:
                recording.pcm += pcm
                recording.num_received += len(pcm) // SAMPLE_BYTES
            case wire.CommitAudio() if recording:
                recording.is_committed = True

    def cancel(self, channel: int) -> None:
        self._recordings.pop(channel, None)

    @property
    def busy(self) -> bool:
        return any(recording.has_work for recording in self._recordings.values())

    def step(self, outbox: Outbox) -> None:
        channel = next(channel for channel, each in self._recordings.items() if each.has_work)
        recording = self._recordings.pop(channel)
        self._recordings[channel] = recording
        if not recording.has_chunk:
            # Less than a chunk counts as done, or a small --audio-backlog would never fill one.
            recording.num_reported = recording.num_received
            outbox.put(channel, Progress(recording.num_reported))
            return
        size = recording.stream.chunk_samples * SAMPLE_BYTES
        samples = np.frombuffer(recording.pcm[:size], "<i2").astype(np.float32) / np.float32(32768)
        del recording.pcm[:size]
        is_last = not recording.pcm
        with outbox.guard(channel):
            turns = recording.stream.feed(samples, is_last)
            num_done = recording.num_received - len(recording.pcm) // SAMPLE_BYTES
            outbox.put(channel, TranscriptDelta(0, "", turns), Progress(num_done))
            if is_last:
                outbox.put(channel, Completed(0, None))
                self.cancel(channel)

    def stats(self) -> wire.Stats:
        return wire.Stats(running=len(self._recordings))


TASK = DiarizeTask
