"""A loaded model: feeds requests to its engine, and sends what comes out."""

import time

from mlxserve.core import wire
from mlxserve.core.disk_cache import DiskCacheFolder
from mlxserve.core.footprint import PROCESS_BYTES
from mlxserve.worker.device import Device
from mlxserve.worker.generate.distributed.group import Group
from mlxserve.worker.generate.distributed.mirror import GroupDecoder
from mlxserve.worker.generate.engine import FEATURE_SHARE, Engine
from mlxserve.worker.generate.input_processor import InputProcessor
from mlxserve.worker.generate.kv_cache.disk.identity import identity
from mlxserve.worker.generate.kv_cache.disk.store import DiskStore
from mlxserve.worker.generate.kv_cache.disk.tier import DiskTier
from mlxserve.worker.generate.output_processor import OutputProcessor
from mlxserve.worker.generate.runner import ModelRunner
from mlxserve.worker.generate.sequence import Sequence
from mlxserve.worker.link import Link, failure
from mlxserve.worker.models.interface import Model
from mlxserve.worker.models.text import TextModel

# How long an engine that has no memory to run anything waits, before it looks again.
_BLOCKED_SECONDS = 0.01


def _load(intake: InputProcessor, feature_bytes: int) -> Model:
    checkpoint, trusted = intake.checkpoint, intake.settings.trust_remote_code
    if not intake.needs_mlx_vlm:
        alter = intake.lora.apply if intake.lora else None
        return TextModel(checkpoint, intake.float32, trusted, alter)
    # It takes seconds to import, which a text model is spared.
    from mlxserve.worker.models.vision import VisionModel

    return VisionModel(checkpoint, intake.float32, trusted, intake.processor, feature_bytes)


def _decoder(intake: InputProcessor, group: Group | None, feature_bytes: int) -> ModelRunner:
    settings, trusted = intake.settings, intake.settings.trust_remote_code
    if group:
        return GroupDecoder(group, settings.kv_bits, settings.speculation)
    model = _load(intake, feature_bytes)
    draft = TextModel(intake.draft, intake.float32, trusted) if intake.draft else None
    return ModelRunner(model, settings.kv_bits, settings.speculation, draft)


def _disk(intake: InputProcessor, device: Device) -> DiskTier | None:
    settings = intake.settings
    # One rank's part of a prompt is of no use unless all the others still have theirs.
    if settings.disk_cache_size == 0 or intake.split:
        return None
    folders = [each.folder for each in (intake.checkpoint, intake.draft, intake.lora) if each]
    details = intake.float32, intake.needs_mlx_vlm, settings.kv_bits, device.name
    return DiskTier(DiskStore(DiskCacheFolder(settings), identity(folders, *details)))


class Service:
    def __init__(self, intake: InputProcessor, device: Device, link: Link) -> None:
        settings = intake.settings
        spare = max(settings.memory_bytes - intake.weight_bytes - PROCESS_BYTES, 0)
        prefix_bytes = settings.prefix_cache_size
        if prefix_bytes is None:
            prefix_bytes = settings.memory_bytes // 4
        folder, split = intake.checkpoint.folder, intake.split
        self._group = Group(folder, split, intake.float32, settings, link) if split else None
        decoder = _decoder(intake, self._group, prefix_bytes // FEATURE_SHARE)
        device.settle(settings.memory_bytes, settings.wired_limit)
        self.engine = Engine(
            decoder,
            settings.max_batch,
            spare,
            prefix_bytes,
            _disk(intake, device),
            intake.token_bytes,
        )
        self._intake = intake
        self._device = device
        self._link = link
        self._replies: dict[int, OutputProcessor] = {}
        self._channels: dict[Sequence, int] = {}
        self._generated = 0

    def describe(self) -> wire.Loaded:
        traits = self.engine.traits
        sharding = (self._group.mode, self._group.ranks) if self._group else (None, [])
        return wire.Loaded(self._device.name, traits.dtype, traits.unbatched_because, *sharding)

    @property
    def busy(self) -> bool:
        return self.engine.busy

    def close(self) -> None:
        for channel in list(self._replies):
            self._close(channel)
        self.engine.close()

    def obey(self, channel: int, command: wire.Command) -> None:
        if isinstance(command, wire.Start):
            self._start(channel, self._intake.prepared.pop(channel, None))
        elif isinstance(command, wire.Cancel):
            self._close(channel)
        elif isinstance(command, wire.SetCacheBudget):
            self.engine.allow(command.size)
            self._link.send([], self._stats())

    def _start(self, channel: int, reply: OutputProcessor | None) -> None:
        """None is a request that was cancelled on its way here. The front still wants a report."""
        if reply:
            self._replies[channel] = reply
            for sequence in reply.sequences:
                self._channels[sequence] = channel
                self.engine.add(sequence)
        self._link.send([(channel, reply.started())] if reply else [], self._stats())

    def _close(self, channel: int) -> None:
        if reply := self._replies.pop(channel, None):
            reply.cancel()
            for sequence in reply.sequences:
                del self._channels[sequence]

    def step(self) -> None:
        outcome = self.engine.step()
        self._generated += len(outcome.sampled)
        answers: list[tuple[int, wire.Answer]] = []
        for sequence, error in outcome.failed:
            if (channel := self._channels.get(sequence)) is not None:
                answers.append((channel, failure(error)))
                self._close(channel)
        for sampled in outcome.sampled:
            if (channel := self._channels.get(sampled.sequence)) is not None:
                reply = self._replies[channel]
                try:
                    answers += [(channel, event) for event in reply.take(sampled)]
                    over = reply.complete
                except Exception as error:
                    answers.append((channel, failure(error)))
                    over = True
                if over:
                    self._close(channel)
        self._link.send(answers, self._stats())
        if self._group:
            self._group.tell()
        if self.engine.scheduler.waiting and not self.engine.scheduler.running:
            time.sleep(_BLOCKED_SECONDS)

    def _stats(self) -> wire.Stats:
        return wire.Stats(
            running=len(self.engine.scheduler.running),
            waiting=self.engine.waiting,
            prefix_cache_bytes=self.engine.prefixes.bytes,
            peak_memory_bytes=self._device.peak_memory(),
            sequence_bytes=self.engine.scheduler.held_bytes,
            generated_tokens=self._generated,
            need=self.engine.scheduler.need(),
        )
