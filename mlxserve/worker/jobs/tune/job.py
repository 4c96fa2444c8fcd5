"""Loads a model as a worker does, and then answers the tuner's commands, one at a time."""

import dataclasses
import time
from collections.abc import Callable

import mlx.core as mx
from msgspec.structs import replace

from mlxserve.engine.prefill_budget import PrefillBudget
from mlxserve.models.optimizations.forced_attention import ForcedAttention
from mlxserve.models.optimizations.optimization import Optimization
from mlxserve.protocol import wire
from mlxserve.protocol.errors import ServeError, describe
from mlxserve.protocol.tuning import (
    Candidate,
    Check,
    Checked,
    Choices,
    MakePlan,
    Measure,
    Plan,
    Sample,
    Workload,
)
from mlxserve.worker.device import Device
from mlxserve.worker.job import Job
from mlxserve.worker.jobs.tune.agreement import Agreement
from mlxserve.worker.jobs.tune.workloads import Workloads
from mlxserve.worker.jobs.verify.verifier import load_model

# Optimizations may take this share of the memory that the weights leave. The rest is the caches'.
_MEMORY_SHARE = 0.25
# A first run compiles kernels, which is little beside a run of this length.
_NEEDS_NO_WARM_UP_SECONDS = 5


class LoadedModel:
    """The model under test."""

    def __init__(self, command: wire.Open, device: Device) -> None:
        # Every prompt must be computed, and none belongs in the owner's cache.
        settings = dataclasses.replace(command.settings, prefix_cache_size=0, disk_cache_size=0)
        command = replace(command, settings=settings)
        self._task, self.loaded, self._prompts = load_model(command, device)
        self._runner = self._task.engine.runner
        self._optimizer = self._runner.optimizer
        self._agreement: Agreement | None = None
        # What the scheduler has learned under each set of choices, and the workloads that have run.
        self._budgets: dict[str, PrefillBudget] = {}
        self._warm: set[tuple[str, Workload]] = set()
        shapes = []
        for optimization in self._optimizer.optimizations:
            if isinstance(optimization, ForcedAttention) and not _why_not(optimization):
                shapes = optimization.shapes
        context = self._task.describe().context_length or 0
        self._workloads = Workloads(self._task, self._prompts, context, shapes)

    def plan(self) -> Plan:
        workloads = self._workloads.sized()
        candidates, skipped = {}, {}
        for optimization in self._optimizer.optimizations:
            name = optimization.name
            if reason := _why_not(optimization):
                skipped[name] = reason
                continue
            offered = []
            for choice, changed in optimization.candidates(workloads).items():
                description = optimization.describe(choice)
                offered.append(Candidate(choice, description, changed, optimization.goes_by_steps))
            if offered:
                candidates[name] = offered
            elif name not in self._optimizer.in_use:
                skipped[name] = "it would change no pass at this device's speed"
        inputs = self._task.inputs
        free_bytes = inputs.settings.memory_bytes - inputs.memory.load_bytes
        return Plan(
            self.loaded.dtype, workloads, candidates, skipped, int(free_bytes * _MEMORY_SHARE)
        )

    def check(self, choices: Choices, workloads: list[Workload]) -> Checked:
        if self._agreement is None:
            kv_bits = self._task.inputs.settings.kv_bits
            self._agreement = Agreement(self._runner, self._prompts, workloads, kv_bits)
        fault = self._use(choices) or self._agreement.fault()
        return Checked(fault, self._optimizer.in_use)

    def measure(self, choices: Choices, workload: Workload) -> Sample:
        if fault := self._use(choices):
            raise ServeError(fault)
        key = repr(sorted(choices.items()))
        budget = self._budgets.setdefault(key, PrefillBudget())
        while True:
            mx.reset_peak_memory()
            began = time.perf_counter()
            speed = self._workloads.tokens_per_second(workload, budget)
            is_warm = (key, workload) in self._warm
            self._warm.add((key, workload))
            if is_warm or time.perf_counter() - began > _NEEDS_NO_WARM_UP_SECONDS:
                return Sample(speed, mx.get_peak_memory())

    def _use(self, choices: Choices) -> str | None:
        """Put these choices in use. Returns why one of them is not, if so."""
        self._optimizer.use(choices)
        rejected = self._optimizer.rejected
        return next((rejected[name] for name in choices if name in rejected), None)


def _why_not(optimization: Optimization) -> str | None:
    try:
        return optimization.why_not()
    except Exception as error:
        return f"it cannot be tried on this family ({describe(error, 120)})"


class _Session:
    """The commands of one process, of which the first opens the model."""

    _model: LoadedModel

    def answer(self, command: object, device: Device, _: Callable[[object], None]) -> object:
        match command:
            case wire.Open():
                self._model = LoadedModel(command, device)
                return self._model.loaded
            case Check(choices, workloads):
                return self._model.check(choices, workloads)
            case Measure(choices, workload):
                return self._model.measure(choices, workload)
        return self._model.plan()


JOB: Job[object] = Job(wire.Open | MakePlan | Check | Measure, _Session().answer, repeats=True)
