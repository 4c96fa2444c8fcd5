"""Loads a model as a worker does, runs the checks, and judges them."""

import dataclasses
import logging
from collections.abc import Callable

import msgspec
import numpy as np
from numpy.typing import NDArray

from mlxserve.hub.checkpoint.footprint import footprint
from mlxserve.protocol import wire
from mlxserve.protocol.errors import Fault, ServeError, describe
from mlxserve.protocol.tuning import Tuning
from mlxserve.protocol.verification import CheckResult, Verification
from mlxserve.settings.declared import Settings
from mlxserve.settings.units import format_size
from mlxserve.system.scratch import scratch_folder
from mlxserve.worker.device import Device
from mlxserve.worker.job import Job
from mlxserve.worker.jobs.verify.checks import Checks, Trial
from mlxserve.worker.jobs.verify.harness import Completion, Harness
from mlxserve.worker.jobs.verify.prompts import BRIEF_REPLY_TOKENS, REPLY_TOKENS, Prompts
from mlxserve.worker.jobs.verify.reference import Expected, Reference
from mlxserve.worker.jobs.verify.speed import alone_speeds, batch_speeds
from mlxserve.worker.jobs.verify.tolerance import measure_noise, number_type, tolerance_for
from mlxserve.worker.tasks.generate.task import GenerateTask

log = logging.getLogger(__name__)

# Log-probabilities are compared down to this, so that an impossible token's is a number.
_LOWEST_LOGPROB = -100.0


def verify(
    path: str,
    settings: Settings,
    device: Device,
    progress: Callable[[Verification], None] = lambda _: None,
    brief: bool = False,
    tuning: Tuning | None = None,
) -> Verification:
    """Verify the chat model in a folder. `progress` gets the report so far, after each stage.

    It must not be sharded. Raises if it does not load, or if its library's own loop does not run.
    With `brief`, replies are shorter and no speed is measured.
    """
    with scratch_folder() as scratch:
        settings = dataclasses.replace(settings, cache_dir=scratch)
        task, loaded, prompts = load_model(wire.Open(path, settings, tuning=tuning), device)
        try:
            return _run(task, loaded, prompts, device, progress, brief)
        finally:
            task.close()


def load_model(command: wire.Open, device: Device) -> tuple[GenerateTask, wire.Loaded, Prompts]:
    """Load a chat model as a worker does, and write prompts for it."""
    memory_limit = command.settings.memory_for(device.working_set)
    settings = dataclasses.replace(command.settings, memory_limit=memory_limit)
    task = GenerateTask(msgspec.structs.replace(command, settings=settings), device)
    opened = task.describe()
    needed = footprint(opened.weight_bytes)
    if needed > memory_limit:
        sizes = f"{format_size(needed)}, and --memory-limit is {format_size(memory_limit)}"
        raise ServeError(f"this model needs {sizes}", Fault.TOO_LARGE)
    prompts = Prompts(lambda text: _tokenize(task, text), opened.context_length or 0)
    loaded = task.load()
    device.settle(memory_limit, settings.wired_limit)
    return task, loaded, prompts


def _run(
    task: GenerateTask,
    loaded: wire.Loaded,
    prompts: Prompts,
    device: Device,
    progress: Callable[[Verification], None],
    brief: bool,
) -> Verification:
    kv_bits = task.inputs.settings.kv_bits
    reference = Reference(
        task.engine.runner, task.inputs.needs_mlx_vlm, kv_bits, task.inputs.adapters.own
    )
    reply_tokens = BRIEF_REPLY_TOKENS if brief else REPLY_TOKENS
    harness = Harness(task, reply_tokens)
    try:
        noise = measure_noise(reference, prompts, reply_tokens)
    except Exception as error:
        message = f"{reference.library}'s own loop fails on this model ({describe(error)})"
        raise ServeError(message, Fault.UNSUPPORTED) from error
    computes_in = number_type(reference.module, loaded.dtype, not device.is_cpu)
    report = Verification(
        device=loaded.device,
        on_gpu=not device.is_cpu,
        library=reference.library,
        number_type=computes_in,
        fast_paths=loaded.fast_paths,
        optimizations=loaded.optimizations,
        noise=noise,
        tolerance=tolerance_for(computes_in, kv_bits, noise),
    )
    checks = Checks(task, harness, reference, prompts)
    for name, check in checks.in_order().items():
        progress(report)
        harness.reset()
        try:
            report.checks.append(_judge(name, check(), report.tolerance))
        except Exception as error:
            log.debug("a check failed", exc_info=True)
            report.checks.append(CheckResult(name, "failed", describe(error)))
    progress(report)
    # The speed of an engine that is wrong says nothing.
    if not brief and all(result.status != "failed" for result in report.checks):
        harness.reset()
        short, long = (checks.by_itself(prompt) for prompt in (prompts.short[-1], prompts.long))
        report.speeds = alone_speeds(checks.with_reference(short), checks.with_reference(long))
        report.speeds += batch_speeds(harness, prompts)
    report.peak_memory_bytes = device.peak_memory()
    return report


def _judge(name: str, trial: Trial, tolerance: float) -> CheckResult:
    """Judge a check by its worst reply.

    A mean forgives the one token at which rounding chose another expert. A fault in a cache, a
    mask or a position moves every token after it.
    """
    if not trial.compared:
        return CheckResult(name, "skipped", trial.detail)
    differences = [_differences(*pair) for pair in trial.compared]
    error = max(float(reply.mean()) for reply in differences)
    largest = max(float(reply.max()) for reply in differences)
    if error > tolerance:
        return CheckResult(name, "failed", trial.detail, error, largest)
    if not trial.took_path:
        return CheckResult(name, "skipped", f"its path was not taken: {trial.detail}")
    return CheckResult(name, "passed", trial.detail, error, largest)


def _differences(completion: Completion, expected: Expected) -> NDArray[np.float64]:
    """[reply token, candidate]: for the engine's likeliest tokens, and then for its choice."""
    rows = []
    for token, score, logprobs in zip(
        completion.reply, completion.scores, expected.logprobs, strict=True
    ):
        # A greedy choice must be the library's best too, but for a near-tie.
        pairs = [(value, logprobs[other]) for other, value in score.alternatives]
        rows.append([*pairs, (logprobs[token], logprobs.max())])
    values = np.maximum(np.array(rows, np.float64), _LOWEST_LOGPROB)
    if np.isnan(values).any():
        raise FloatingPointError("some log-probabilities are not numbers")
    return np.abs(np.diff(values)[..., 0])


def _tokenize(task: GenerateTask, text: str) -> list[int]:
    answer = task.query(wire.Tokenize(text, add_special=True))
    assert isinstance(answer, wire.TokensResult)
    task.inputs.check_tokens(answer.tokens, "prompt")
    return answer.tokens


def _work(command: wire.Open, device: Device, send: Callable[[object], None]) -> Verification:
    return verify(command.path, command.settings, device, send, tuning=command.tuning)


JOB = Job(wire.Open, _work)
