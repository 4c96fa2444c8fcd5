"""A loaded speech model, shared by all its connections and files."""

import numpy as np
from mlx_audio.stt.models.whisper.tokenizer import LANGUAGES

from mlxserve.core import wire
from mlxserve.core.speech import Completed, SpeechEvent
from mlxserve.worker.device import Device
from mlxserve.worker.link import Link, failure
from mlxserve.worker.transcribe.commits import CommitQueue
from mlxserve.worker.transcribe.input_processor import TranscribeInputProcessor


def _with_language_name(event: SpeechEvent) -> SpeechEvent:
    if isinstance(event, Completed):
        return Completed(event.item, LANGUAGES.get(event.language))
    return event


class SpeechService:
    def __init__(self, intake: TranscribeInputProcessor, device: Device, link: Link) -> None:
        self._intake = intake
        self._model = intake.load()
        device.settle(intake.settings.memory_bytes, intake.settings.wired_limit)
        self._device = device
        self._link = link
        # In the order of their turns.
        self._queues: dict[int, CommitQueue] = {}

    def describe(self) -> wire.Loaded:
        return wire.Loaded(self._device.name, self._model.dtype, "speech takes turns, by windows")

    @property
    def busy(self) -> bool:
        return any(queue.has_work() for queue in self._queues.values())

    def obey(self, channel: int, command: wire.Command) -> None:
        queue = self._queues.get(channel)
        match command:
            case wire.ConfigureTranscription(options) if queue:
                queue.decoder.options = self._intake.normalised(options)
            case wire.ConfigureTranscription(options):
                decoder = self._model.decoder(self._intake.normalised(options))
                self._queues[channel] = CommitQueue(decoder)
            case wire.AppendAudio(pcm) if queue:
                queue.append(np.frombuffer(pcm, "<i2").astype(np.float32) / np.float32(32768))
            case wire.CommitAudio() if queue:
                queue.commit()
            case wire.ClearAudio() if queue:
                queue.clear()
                self._report([])
            case wire.Cancel():
                self._queues.pop(channel, None)
                self._report([])

    def step(self) -> None:
        """A live commit takes over within a step. The others take turns, a whole pass each."""
        ready = [channel for channel, queue in self._queues.items() if queue.has_work()]
        channel = next((each for each in ready if self._queues[each].urgent), ready[0])
        queue = self._queues[channel]
        answers: list[wire.Answer]
        try:
            answers = list(map(_with_language_name, queue.step()))
            if not queue.in_mid_pass:
                self._queues[channel] = self._queues.pop(channel)
            else:
                self._queues = {channel: queue} | self._queues
        except Exception as error:
            del self._queues[channel]
            answers = [failure(error)]
        self._report([(channel, answer) for answer in answers])

    def _report(self, answers: list[tuple[int, wire.Answer]]) -> None:
        running = sum(queue.has_work() for queue in self._queues.values())
        self._link.send(answers, wire.Stats(running, peak_memory_bytes=self._device.peak_memory()))
