"""Text to speech as a task: speaks one sentence at a time, in order of arrival."""

import contextlib
from collections.abc import Generator, Mapping
from pathlib import Path

from mlxserve.hub.checkpoint.memory import estimate_memory
from mlxserve.models.checkpoint import inspect
from mlxserve.protocol import wire
from mlxserve.protocol.link import Link
from mlxserve.protocol.request import Sampling
from mlxserve.protocol.synthesis import TOKEN_SECONDS, AudioChunk, SynthesisRequest
from mlxserve.worker.device import Device
from mlxserve.worker.task import Outbox, Task, unsupported
from mlxserve.worker.tasks.speak.families import ADAPTERS
from mlxserve.worker.tasks.speak.model import TtsModel


class SpeakTask(Task[SynthesisRequest]):
    """Serves a text-to-speech model. Each step makes one chunk of the oldest sentence.

    The front sends a client's next sentence only when its last is done, so clients take turns.
    """

    def __init__(self, command: wire.Open, device: Device) -> None:
        settings = command.settings
        checkpoint = inspect(Path(command.path), settings.trust_remote_code)
        self._device = device
        self._memory = estimate_memory(checkpoint, settings, device.is_cpu)
        adapter = ADAPTERS.get(checkpoint.family, TtsModel)
        self._model = adapter(checkpoint, settings.trust_remote_code)
        self._sentences: dict[int, Generator[AudioChunk, None, None]] = {}
        self._spoken_seconds = 0.0

    def describe(self) -> wire.Opened:
        return wire.Opened(self._memory.weight_bytes, None, None, Sampling(), takes_token_ids=False)

    def prepare(
        self, command: wire.Prepare, attachments: Mapping[bytes, bytes]
    ) -> tuple[SynthesisRequest, int]:
        if not isinstance(command.request, SynthesisRequest):
            raise unsupported(command)
        return self._model.validate(command.request), 0

    def load(self, link: Link) -> wire.Loaded:
        self._model.load(self._memory.float32)
        return wire.Loaded(self._device.name, self._model.dtype, "it speaks a sentence at a time")

    def add(self, channel: int, request: SynthesisRequest, outbox: Outbox) -> None:
        self._sentences[channel] = self._model.speak(request)

    def cancel(self, channel: int) -> None:
        chunks = self._sentences.pop(channel, None)
        if chunks is not None:
            chunks.close()

    @property
    def busy(self) -> bool:
        return bool(self._sentences)

    def step(self, outbox: Outbox) -> None:
        channel, chunks = next(iter(self._sentences.items()))
        # Some families print their progress.
        with outbox.guard(channel), contextlib.redirect_stdout(None):
            chunk = next(chunks)
            outbox.put(channel, chunk)
            self._spoken_seconds += len(chunk.pcm) / 2 / chunk.sample_rate
            if chunk.is_last:
                del self._sentences[channel]

    def stats(self) -> wire.Stats:
        running = min(len(self._sentences), 1)
        tokens = round(self._spoken_seconds / TOKEN_SECONDS)
        return wire.Stats(running, len(self._sentences) - running, generated_tokens=tokens)


TASK = SpeakTask
