"""A loaded embedding model or reranker, shared by all its requests."""

import time
from dataclasses import dataclass

import numpy as np

from mlxserve.core import wire
from mlxserve.worker.device import Device
from mlxserve.worker.embed.encoder import MOST_PADDING, EncoderInput
from mlxserve.worker.embed.input_processor import EmbedInputProcessor
from mlxserve.worker.embed.job import Job
from mlxserve.worker.link import Link, failure
from mlxserve.worker.prefill_budget import MAX_PAIRS, SHARED_SECONDS, PrefillBudget

_ALWAYS_PADDED = 4


@dataclass(frozen=True)
class _Member:
    channel: int
    place: int
    row: EncoderInput


class EncoderService:
    def __init__(self, intake: EmbedInputProcessor, device: Device, link: Link) -> None:
        self._intake = intake
        self._model = intake.load()
        device.settle(intake.settings.memory_bytes, intake.settings.wired_limit)
        self._device = device
        self._link = link
        self._pace = PrefillBudget()
        # In the order of their turns.
        self._jobs: dict[int, Job] = {}

    def describe(self) -> wire.Loaded:
        return wire.Loaded(self._device.name, self._model.dtype, None)

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def obey(self, channel: int, command: wire.Command) -> None:
        if isinstance(command, wire.Start):
            if job := self._intake.prepared.pop(channel, None):
                self._jobs[channel] = job
            self._report([])
        elif isinstance(command, wire.Cancel) and channel in self._jobs:
            del self._jobs[channel]
            self._report([])

    def step(self) -> None:
        batch = self._take_batch()
        channels = dict.fromkeys(member.channel for member in batch)
        answers: list[tuple[int, wire.Answer]] = []
        try:
            self._compute(batch)
        except Exception as error:
            answers = [(channel, failure(error)) for channel in channels]
        else:
            done = (channel for channel in channels if not self._jobs[channel].waiting)
            answers = [(channel, _answer(self._jobs[channel])) for channel in done]
        for channel, _ in answers:
            del self._jobs[channel]
        self._report(answers)

    def _take_batch(self) -> list[_Member]:
        """The longest row of the request whose turn it is, and anyone's that are nearly as long."""
        first = next(iter(self._jobs))
        width = len(self._jobs[first].waiting[-1][1].tokens)
        least = width - min(max(width // 8, _ALWAYS_PADDED), MOST_PADDING)
        room = max(min(self._pace.chunk_size(SHARED_SECONDS), MAX_PAIRS // width) // width, 1)
        batch: list[_Member] = []
        for channel, job in self._jobs.items():
            while job.waiting and len(batch) < room:
                if not least <= len(job.waiting[-1][1].tokens) <= width:
                    break
                batch.append(_Member(channel, *job.waiting.pop()))
        self._jobs[first] = self._jobs.pop(first)
        return batch

    def _compute(self, batch: list[_Member]) -> None:
        began = time.perf_counter()
        outputs = np.array(self._model.run([member.row for member in batch]))
        self._pace.record(len(batch) * len(batch[0].row.tokens), time.perf_counter() - began)
        for member, output in zip(batch, outputs, strict=True):
            self._jobs[member.channel].outputs[member.place] = output

    def _report(self, answers: list[tuple[int, wire.Answer]]) -> None:
        stats = wire.Stats(len(self._jobs), peak_memory_bytes=self._device.peak_memory())
        self._link.send(answers, stats)


def _answer(job: Job) -> wire.Answer:
    try:
        return job.answer()
    except Exception as error:
        return failure(error)
