"""Transcription as a task: shares one speech model among live connections and files."""

import numpy as np
from mlx_audio.stt.models.whisper.tokenizer import LANGUAGES
from msgspec.structs import replace

from mlxserve.protocol import wire
from mlxserve.protocol.link import Link
from mlxserve.protocol.transcription import Completed, SpeechEvent
from mlxserve.worker.device import Device
from mlxserve.worker.task import Outbox, Task
from mlxserve.worker.tasks.transcribe.commits import CommitQueue
from mlxserve.worker.tasks.transcribe.input_processor import TranscribeInputProcessor


class TranscribeTask(Task[None]):
    """Serves a speech-to-text model. Audio is streamed in, so requests come through `feed`."""

    def __init__(self, command: wire.Open, device: Device) -> None:
        self._inputs = TranscribeInputProcessor(command.path, command.settings, device.is_cpu)
        self._device = device
        # In round-robin order.
        self._queues: dict[int, CommitQueue] = {}

    def describe(self) -> wire.Opened:
        return self._inputs.describe()

    def query(self, command: wire.Command) -> wire.Answer:
        return self._inputs.query(command)

    def load(self, link: Link) -> wire.Loaded:
        self._model = self._inputs.load()
        return wire.Loaded(self._device.name, self._model.dtype, "speech takes turns, by windows")

    def feed(self, channel: int, command: wire.Command) -> None:
        queue = self._queues.get(channel)
        match command:
            case wire.ConfigureTranscription(options) if queue:
                queue.decoder.options = self._inputs.validate(options)
            case wire.ConfigureTranscription(options):
                decoder = self._model.decoder(self._inputs.validate(options))
                self._queues[channel] = CommitQueue(decoder)
            case wire.AppendAudio(pcm) if queue:
                queue.append(np.frombuffer(pcm, "<i2").astype(np.float32) / np.float32(32768))
            case wire.PreviewAudio() if queue:
                queue.preview()
            case wire.CommitAudio() if queue:
                queue.commit()
            case wire.ClearAudio() if queue:
                queue.clear()

    def cancel(self, channel: int) -> None:
        self._queues.pop(channel, None)

    @property
    def busy(self) -> bool:
        return any(queue.has_work() for queue in self._queues.values())

    def step(self, outbox: Outbox) -> None:
        """Advance one request. A live commit preempts, and others take turns of a whole pass."""
        ready = [channel for channel, queue in self._queues.items() if queue.has_work()]
        channel = next((channel for channel in ready if self._queues[channel].urgent), ready[0])
        queue = self._queues[channel]
        with outbox.guard(channel):
            outbox.put(channel, *map(_with_language_name, queue.step()))
            if queue.in_mid_pass:
                self._queues = {channel: queue} | self._queues
            else:
                self._queues[channel] = self._queues.pop(channel)

    def stats(self) -> wire.Stats:
        return wire.Stats(running=sum(queue.has_work() for queue in self._queues.values()))


TASK = TranscribeTask


def _with_language_name(event: SpeechEvent) -> SpeechEvent:
    if isinstance(event, Completed):
        return replace(event, language=LANGUAGES.get(event.language))
    return event
