"""Embedding and reranking as a task: batches rows of similar length, from any requests."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mlxserve.engine.prefill_budget import MAX_PAIRS, PrefillBudget
from mlxserve.protocol import wire
from mlxserve.protocol.encoding import EncodeRequest
from mlxserve.protocol.link import Link
from mlxserve.worker.device import Device
from mlxserve.worker.task import Outbox, Task, unsupported
from mlxserve.worker.tasks.embed.encoder import MAX_PADDING, EncoderInput
from mlxserve.worker.tasks.embed.input_processor import EmbedInputProcessor
from mlxserve.worker.tasks.embed.job import EmbedJob

# Even short rows may be padded by this many tokens to share a batch.
_MIN_PADDING = 4


@dataclass(frozen=True)
class _BatchRow:
    """One row of a batch, with the request that it came from and its index there."""

    channel: int
    index: int
    row: EncoderInput


class EmbedTask(Task[EmbedJob]):
    """Serves an embedding model or a reranker. Each step is one forward pass."""

    def __init__(self, command: wire.Open, device: Device) -> None:
        path, settings = command.path, command.settings
        self._inputs = EmbedInputProcessor(path, settings, command.task, device.is_cpu)
        self._device = device
        self._budget = PrefillBudget()
        # In round-robin order.
        self._jobs: dict[int, EmbedJob] = {}

    def describe(self) -> wire.Opened:
        return self._inputs.describe()

    def prepare(
        self, command: wire.Prepare, attachments: Mapping[bytes, bytes]
    ) -> tuple[EmbedJob, int]:
        if not isinstance(command.request, EncodeRequest):
            raise unsupported(command)
        job = self._inputs.prepare(command.request)
        return job, job.tokens

    def query(self, command: wire.Command) -> wire.Answer:
        return self._inputs.query(command)

    def load(self, link: Link) -> wire.Loaded:
        self._model = self._inputs.load()
        return wire.Loaded(self._device.name, self._model.dtype, None)

    def add(self, channel: int, request: EmbedJob, outbox: Outbox) -> None:
        self._jobs[channel] = request

    def cancel(self, channel: int) -> None:
        self._jobs.pop(channel, None)

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def step(self, outbox: Outbox) -> None:
        batch = self._take_batch()
        channels = dict.fromkeys(member.channel for member in batch)
        with outbox.guard(*channels):
            self._compute(batch)
        for channel in channels:
            if channel in self._jobs and not self._jobs[channel].waiting:
                with outbox.guard(channel):
                    outbox.put(channel, self._jobs.pop(channel).answer())

    def stats(self) -> wire.Stats:
        return wire.Stats(running=len(self._jobs))

    def _take_batch(self) -> list[_BatchRow]:
        """Take the longest row of the next request in turn, and any that are nearly as long."""
        first = next(iter(self._jobs))
        _, longest = self._jobs[first].waiting[-1]
        width = len(longest.tokens)
        shortest = width - min(max(width // 8, _MIN_PADDING), MAX_PADDING)
        tokens = min(self._budget.chunk_size(self._budget.shared_seconds()), MAX_PAIRS // width)
        max_rows = max(tokens // width, 1)
        batch: list[_BatchRow] = []
        for channel, job in self._jobs.items():
            while job.waiting and len(batch) < max_rows:
                index, row = job.waiting[-1]
                if not shortest <= len(row.tokens) <= width:
                    break
                job.waiting.pop()
                batch.append(_BatchRow(channel, index, row))
        # Its next turn comes after all the others'.
        self._jobs[first] = self._jobs.pop(first)
        return batch

    def _compute(self, batch: list[_BatchRow]) -> None:
        began = time.perf_counter()
        outputs = np.array(self._model.run([member.row for member in batch]))
        self._budget.record(len(batch) * len(batch[0].row.tokens), time.perf_counter() - began)
        for member, output in zip(batch, outputs, strict=True):
            self._jobs[member.channel].outputs[member.index] = output


TASK = EmbedTask
