"""Text generation as a task: feeds requests to the engine, and turns its tokens into events."""

import functools
import time
from collections import Counter
from collections.abc import Mapping

from mlxserve.engine.distributed.group import ProcessGroup
from mlxserve.engine.distributed.leader import LeaderRunner
from mlxserve.engine.engine import Engine
from mlxserve.engine.executor import ENCODER_CACHE_DIVISOR
from mlxserve.engine.kv_cache.disk.convert import span_layout
from mlxserve.engine.kv_cache.disk.identity import open_store, source_digest
from mlxserve.engine.kv_cache.disk.store import DiskStore, SpanLayout
from mlxserve.engine.limits import Limits
from mlxserve.engine.runner import ModelRunner
from mlxserve.engine.sequence import Sequence
from mlxserve.hub.checkpoint.drafters import DRAFT_MODEL
from mlxserve.hub.checkpoint.footprint import PROCESS_BYTES
from mlxserve.models.interface import Model
from mlxserve.models.loading import convert_to_float16
from mlxserve.models.lora.handle import total_size
from mlxserve.models.lora.replacing import replace_weights
from mlxserve.models.text import TextModel
from mlxserve.protocol import wire
from mlxserve.protocol.link import Link
from mlxserve.protocol.request import Request
from mlxserve.settings.declared import Settings
from mlxserve.system.disk_cache import DiskCacheFolder
from mlxserve.worker.device import Device
from mlxserve.worker.task import Outbox, Task, unsupported
from mlxserve.worker.tasks.generate.drafting import attach_drafter
from mlxserve.worker.tasks.generate.input_processor import InputProcessor
from mlxserve.worker.tasks.generate.output_processor import OutputProcessor

# How long an engine that has no memory to run anything waits before it tries again.
_BLOCKED_SECONDS = 0.01


class GenerateTask(Task[OutputProcessor]):
    """Serves a chat or completion model. A request runs as one sequence for each choice."""

    takes_adapter_and_hostfile = True

    def __init__(self, command: wire.Open, device: Device) -> None:
        self.inputs = InputProcessor(command.path, command.settings, device.is_cpu, command.tuning)
        self._device = device
        self._requests: dict[int, OutputProcessor] = {}
        self._channels: dict[Sequence, int] = {}
        self._generated_tokens = 0
        self._tokens_by_channel: dict[int, int] = {}

    def describe(self) -> wire.Opened:
        return self.inputs.describe()

    def prepare(
        self, command: wire.Prepare, attachments: Mapping[bytes, bytes]
    ) -> tuple[OutputProcessor, int]:
        if not isinstance(command.request, Request):
            raise unsupported(command)
        request = self.inputs.prepare(command.request, attachments)
        return request, request.prompt_tokens

    def query(self, command: wire.Command) -> wire.Answer:
        return self.inputs.query(command)

    def load(self, link: Link | None = None) -> wire.Loaded:
        """Load the weights and start the engine. Only a sharded model needs the link."""
        inputs, settings = self.inputs, self.inputs.settings
        split = inputs.split
        group = None
        if split:
            assert link
            group = ProcessGroup(inputs.checkpoint.folder, split, inputs.float32, settings, link)
        self._runner = _load_runner(inputs, group, _prefix_bytes(settings) // ENCODER_CACHE_DIVISOR)
        if inputs.adapters.own:
            # Now, so that one which does not fit fails the load.
            self._runner.adapters.require(inputs.adapters.own)
        self.start_engine()
        traits = self._runner.traits
        return wire.Loaded(
            self._device.name,
            traits.dtype,
            traits.unbatched_because,
            sharding=group.mode if group else None,
            ranks=group.ranks if group else [],
            optimizations=self._runner.optimizer.in_use,
            fast_paths=traits.fast_paths(settings.kv_bits),
            drafter=inputs.drafter.name if inputs.drafter and self._runner.drafter else None,
        )

    def start_engine(self, speculation: bool = True) -> None:
        """Start an engine on the loaded weights. An earlier one must have been closed."""
        inputs, settings, runner = self.inputs, self.inputs.settings, self._runner
        kv_cache_bytes = max(settings.memory_bytes - inputs.memory.weight_bytes - PROCESS_BYTES, 0)
        prefix_bytes = _prefix_bytes(settings)
        limits = Limits.of(
            runner.traits, settings.max_batch, prefix_bytes, inputs.memory.token_bytes
        )
        disk = _open_disk_cache(inputs, self._device, runner) if prefix_bytes else None
        speculation = speculation and settings.speculation
        self.engine = Engine(runner, limits, kv_cache_bytes, speculation, disk)

    def add(self, channel: int, request: OutputProcessor, outbox: Outbox) -> None:
        self._requests[channel] = request
        self._tokens_by_channel[channel] = 0
        for sequence in request.sequences:
            self._channels[sequence] = channel
            self.engine.add(sequence)
        outbox.put(channel, request.started())

    def cancel(self, channel: int) -> None:
        request = self._requests.pop(channel, None)
        if request:
            request.cancel()
            del self._tokens_by_channel[channel]
            for sequence in request.sequences:
                del self._channels[sequence]

    @property
    def busy(self) -> bool:
        return self.engine.busy

    def step(self, outbox: Outbox) -> None:
        output = self.engine.step()
        self._generated_tokens += len(output.sampled)
        for sequence, error in output.failed:
            channel = self._channels.get(sequence)
            if channel is not None:
                outbox.fail(channel, error)
        for transition in output.transitions:
            channel = self._channels.get(transition.sequence)
            if channel is not None:
                outbox.put(channel, *self._requests[channel].progress.take(transition))
        for sampled in output.sampled:
            channel = self._channels.get(sampled.sequence)
            if channel is None:
                # The request has ended or been cancelled since this token was launched.
                continue
            request = self._requests[channel]
            self._tokens_by_channel[channel] += 1
            with outbox.guard(channel):
                outbox.put(channel, *request.process(sampled))
            if request.complete:
                self.cancel(channel)
        blocked = self.engine.scheduler.waiting and not self.engine.scheduler.running
        if blocked and not outbox.answers:
            time.sleep(_BLOCKED_SECONDS)

    def stats(self) -> wire.Stats:
        drafter = self._runner.drafter
        adapter_bytes: Counter[str] = Counter()
        for adapter in self._runner.adapters.loaded:
            adapter_bytes[str(adapter.files.folder)] += adapter.size
        in_use = total_size(sequence.adapter for sequence in self.engine.scheduler.running)
        return wire.Stats(
            running=len(self.engine.scheduler.running),
            waiting=self.engine.num_waiting,
            prefix_cache_bytes=self.engine.prefixes.bytes,
            sequence_bytes=self.engine.scheduler.sequence_bytes - in_use,
            generated_tokens=self._generated_tokens,
            tokens_by_channel=self._tokens_by_channel,
            preemptions=self.engine.preemptions,
            drafted_tokens=drafter.drafted if drafter else 0,
            accepted_tokens=drafter.accepted if drafter else 0,
            need=self.engine.need(),
            adapters=dict(adapter_bytes),
        )

    def set_cache_budget(self, size: int) -> None:
        self.engine.set_cache_budget(size)

    def close(self) -> None:
        for channel in list(self._requests):
            self.cancel(channel)
        self.engine.close()


TASK = GenerateTask


def _prefix_bytes(settings: Settings) -> int:
    size = settings.prefix_cache_size
    return settings.memory_bytes if size is None else size


def _load_runner(
    inputs: InputProcessor, group: ProcessGroup | None, feature_bytes: int
) -> ModelRunner:
    settings = inputs.settings
    if group:
        return LeaderRunner(group, settings.kv_bits, inputs.choices)
    model = _load_model(inputs, feature_bytes)
    if settings.dtype == "float16":
        # With a vision tower in another type, its features would widen every product to float32.
        convert_to_float16(getattr(model, "module", model.language_model))
    runner = ModelRunner(model, settings.kv_bits, inputs.choices)
    if inputs.drafter:
        attach_drafter(runner, inputs.drafter, inputs.checkpoint, settings, inputs.float32)
    return runner


def _load_model(inputs: InputProcessor, feature_bytes: int) -> Model:
    checkpoint, trusted = inputs.checkpoint, inputs.settings.trust_remote_code
    alter = functools.partial(replace_weights, inputs.fine_tune) if inputs.fine_tune else None
    if not inputs.needs_mlx_vlm:
        return TextModel(checkpoint, inputs.float32, trusted, alter)
    # mlx-vlm takes seconds to import, which a text model is spared.
    from mlxserve.models.vision import VisionModel

    return VisionModel(checkpoint, inputs.float32, trusted, inputs.processor, feature_bytes, alter)


def _open_disk_cache(
    inputs: InputProcessor, device: Device, runner: ModelRunner
) -> DiskStore | None:
    settings = inputs.settings
    # One rank's part of a prompt is of no use unless all the others still have theirs, and a
    # library's own cache objects cannot be written out.
    if settings.disk_cache_size == 0 or inputs.split or runner.traits.unbatched_because:
        return None
    # A draft model has snapshots too, and so entries of its own. With any other drafter or none, a
    # model has the same entries: a long prompt is not computed again because a head has come.
    draft_model = None
    if inputs.drafter and runner.drafter and inputs.drafter.files.kind == DRAFT_MODEL:
        draft_model = inputs.drafter.files
    folders = [part.folder for part in (inputs.checkpoint, draft_model, inputs.fine_tune) if part]
    layout = SpanLayout() if draft_model else span_layout(*runner.span_layout())
    number_type = "float16" if settings.dtype == "float16" else inputs.float32
    details = number_type, inputs.needs_mlx_vlm, settings.kv_bits, device.name
    source = source_digest(runner.model.language_model)
    cache = DiskCacheFolder(settings)
    store = open_store(cache, folders, details, runner.compute_cache, layout, source)
    store.belongs_to(inputs.checkpoint.folder)
    return store
