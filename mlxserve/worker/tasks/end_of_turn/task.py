"""End-of-turn detection as a task, with mlx-audio's Smart Turn. Each step judges one pause."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_audio.vad.utils import load_model
from mlx_lm.utils import dequantize_model

from mlxserve.hub.checkpoint.memory import estimate_memory
from mlxserve.models.checkpoint import inspect
from mlxserve.models.loading import load_weights
from mlxserve.protocol import wire
from mlxserve.protocol.end_of_turn import TurnRequest, TurnVerdict
from mlxserve.protocol.link import Link
from mlxserve.protocol.request import Sampling
from mlxserve.protocol.transcription import RATE
from mlxserve.worker.device import Device
from mlxserve.worker.task import Outbox, Task, unsupported


class EndOfTurnTask(Task[TurnRequest]):
    """Serves a turn model, in order of arrival."""

    def __init__(self, command: wire.Open, device: Device) -> None:
        self._trusted = command.settings.trust_remote_code
        self._checkpoint = inspect(Path(command.path), self._trusted)
        self._memory = estimate_memory(self._checkpoint, command.settings, device.is_cpu)
        self._device = device
        self._waiting: dict[int, TurnRequest] = {}

    def describe(self) -> wire.Opened:
        return wire.Opened(self._memory.weight_bytes, None, None, Sampling(), takes_token_ids=False)

    def prepare(
        self, command: wire.Prepare, attachments: Mapping[bytes, bytes]
    ) -> tuple[TurnRequest, int]:
        if not isinstance(command.request, TurnRequest):
            raise unsupported(command)
        return command.request, 0

    def load(self, link: Link) -> wire.Loaded:
        def build(folder: Path, **_: Any) -> Any:
            # Without these it would skip missing layers, and guess the family from the folder.
            family = self._checkpoint.family
            return load_model(folder, True, strict=True, model_type=family, model_name_parts=[""])

        float32 = self._memory.float32
        self._module = load_weights(
            self._checkpoint, float32, self._trusted, build, dequantize_model
        )
        if float32:
            self._module.dtype = mx.float32
        dtype = str(self._module.dtype).removeprefix("mlx.core.")
        return wire.Loaded(self._device.name, dtype, "it judges one pause at a time")

    def add(self, channel: int, request: TurnRequest, outbox: Outbox) -> None:
        self._waiting[channel] = request

    def cancel(self, channel: int) -> None:
        self._waiting.pop(channel, None)

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def step(self, outbox: Outbox) -> None:
        channel = next(iter(self._waiting))
        pcm = self._waiting.pop(channel).pcm
        with outbox.guard(channel):
            samples = np.frombuffer(pcm, "<i2").astype(np.float32) / np.float32(32768)
            result = self._module.predict_endpoint(samples, sample_rate=RATE)
            outbox.put(channel, TurnVerdict(bool(result.prediction), result.probability))

    def stats(self) -> wire.Stats:
        return wire.Stats(running=len(self._waiting))


TASK = EndOfTurnTask
