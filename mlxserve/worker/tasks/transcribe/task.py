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
from mlxserve.worker.tasks.transcribe.scheduler import Advance, Decode, LookAhead, schedule

# The windows in the batch may take this share of the memory limit, and at most this many bytes.
_BATCH_MEMORY_SHARE, _MAX_BATCH_BYTES = 1 / 16, 2**31
# Eight minutes of audio. Each window's own attention outweighs what more of them would share.
_MAX_WINDOWS = 16


class TranscribeTask(Task[None]):
    """Serves a speech-to-text model. Audio is streamed in, so requests come through `feed`."""

    def __init__(self, command: wire.Open, device: Device) -> None:
        self._inputs = TranscribeInputProcessor(command.path, command.settings, device.is_cpu)
        self._device = device
        self._batch_bytes = min(
            int(command.settings.memory_bytes * _BATCH_MEMORY_SHARE), _MAX_BATCH_BYTES
        )
        # In round-robin order.
        self._queues: dict[int, CommitQueue] = {}

    def describe(self) -> wire.Opened:
        return self._inputs.describe()

    def query(self, command: wire.Command) -> wire.Answer:
        return self._inputs.query(command)

    def load(self, link: Link) -> wire.Loaded:
        self._model = self._inputs.load()
        window_bytes = self._model.window_bytes
        if window_bytes is None:
            self._max_windows = _MAX_WINDOWS
            return wire.Loaded(self._device.name, self._model.dtype, "its requests take turns")
        self._max_windows = min(max(self._batch_bytes // window_bytes, 1), _MAX_WINDOWS)
        return wire.Loaded(self._device.name, self._model.dtype, None)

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
        ready = {channel: queue for channel, queue in self._queues.items() if queue.has_work()}
        match schedule(ready, self._max_windows):
            case Advance(channel):
                self._advance(channel, outbox)
            case LookAhead(channel):
                ready[channel].look_ahead()
                self._advance(channel, outbox)
            case Decode(channels):
                rows = [row for channel in channels for row in ready[channel].rows]
                with outbox.guard(*channels):
                    self._model.decode_step(rows)

    def _advance(self, channel: int, outbox: Outbox) -> None:
        """Step one queue, which keeps its turn until its pass ends or joins the batch."""
        queue = self._queues[channel]
        with outbox.guard(channel):
            outbox.put(channel, *map(_with_language_name, queue.step()))
            if queue.in_mid_pass:
                self._queues = {channel: queue} | self._queues
            else:
                self._queues[channel] = self._queues.pop(channel)

    def stats(self) -> wire.Stats:
        return wire.Stats(running=sum(1 for queue in self._queues.values() if queue.has_work()))


TASK = TranscribeTask


def _with_language_name(event: SpeechEvent) -> SpeechEvent:
    if isinstance(event, Completed):
        return replace(event, language=LANGUAGES.get(event.language))
    return event
