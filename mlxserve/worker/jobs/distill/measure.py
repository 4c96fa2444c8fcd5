"""Measures a finished head as it will be served, on prompts that it was not trained on."""

import time
from dataclasses import dataclass

from mlxserve.engine.engine import Engine
from mlxserve.engine.limits import Limits
from mlxserve.engine.runner import ModelRunner
from mlxserve.worker.jobs.distill.answers import prepare, step
from mlxserve.worker.jobs.distill.prompts import HELD_OUT, TrainingPrompt
from mlxserve.worker.tasks.generate.task import GenerateTask

_REPLY_TOKENS = 80
_WARM_UP = TrainingPrompt("Say a few words about the sea.", {})


@dataclass
class Tally:
    """Decoding after each reply's first token."""

    tokens: int = 0
    passes: int = 0
    seconds: float = 0.0


def measure(task: GenerateTask, runners: list[ModelRunner]) -> list[Tally]:
    """Each runner answers each prompt in turn, so that a change in the machine's load hits all."""
    budget = task.engine.scheduler.cache_budget
    engines = [Engine(runner, Limits.of(runner.traits, 1, 0, 0), budget) for runner in runners]
    # An engine first has to learn what its steps cost.
    for engine in engines:
        _answer(task, engine, _WARM_UP, Tally())
    for drafter in filter(None, (runner.drafter for runner in runners)):
        drafter.drafted = drafter.accepted = 0
    tallies = [Tally() for _ in engines]
    for text in HELD_OUT:
        for engine, tally in zip(engines, tallies, strict=True):
            _answer(task, engine, TrainingPrompt(text, {}), tally)
    return tallies


def _answer(task: GenerateTask, engine: Engine, prompt: TrainingPrompt, tally: Tally) -> None:
    sequence = prepare(task, prompt, _REPLY_TOKENS, sampling={"temperature": 0})
    engine.add(sequence)
    while not sequence.num_generated:
        step(engine)
    began = time.perf_counter()
    while not sequence.finished:
        step(engine)
    tally.seconds += time.perf_counter() - began
    tally.tokens += sequence.num_generated - 1
    tally.passes += sequence.num_generated - 1 - sequence.accepted
    while engine.busy:
        step(engine)
