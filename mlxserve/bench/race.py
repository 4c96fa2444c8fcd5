"""Runs the workloads on one server, or on several by turns."""

import asyncio
import contextlib
import random
import sys

from mlxserve.bench.process import MemoryWatch
from mlxserve.bench.prompts import story
from mlxserve.bench.trial import BenchPlan, Contestant, Figure, Trial
from mlxserve.bench.workloads import WORKLOADS, Step, Workload


async def race(contestants: list[Contestant], plan: BenchPlan) -> None:
    """Warm every server up, run the plan, and leave each one's figures with it."""
    # Servers that we start have empty caches, and get the same prompts every time.
    seed = 0
    if contestants[0].server is None:
        seed = random.getrandbits(32)

    async with contextlib.AsyncExitStack() as stack:
        watches = []
        for contestant in contestants:
            await stack.enter_async_context(contestant.client.http)
            watches.append(stack.enter_context(MemoryWatch(contestant.pid)))
            await _warm_up(contestant, plan)
        context_length = await contestants[0].client.context_length()

        order = list(contestants)
        for run in range(plan.repeats):
            print(f"run {run + 1} of {plan.repeats}", file=sys.stderr)
            # A machine's speed drifts, so servers take turns at each step, and in going first.
            for number, (workload, step, streams) in enumerate(_steps(plan)):
                for contestant in order:
                    rng = random.Random(f"{seed} {run} {number}")
                    trial = Trial(contestant, plan, rng, run, streams, seed, context_length)
                    await _run_step(workload, step, trial)
            order.reverse()

        for contestant, watch in zip(contestants, watches, strict=True):
            _record_agreement(contestant, contestants[0])
            _record_memory(contestant, "peak memory", watch.peak)
            _record_memory(contestant, "peak MLX memory", await contestant.client.mlx_peak_memory())


def _steps(plan: BenchPlan) -> list[tuple[Workload, Step, int]]:
    """Return the steps of one run, each with its workload and its number of streams."""
    steps = []
    for name in plan.workloads:
        workload = WORKLOADS[name]
        counts = plan.streams if workload.by_streams else [1]
        for step in workload.steps:
            steps += [(workload, step, count) for count in counts]
    return steps


async def _run_step(workload: Workload, step: Step, trial: Trial) -> None:
    if workload.is_repetitive:
        async with trial.client.apart():
            await step(trial)
    else:
        await step(trial)


async def _warm_up(contestant: Contestant, plan: BenchPlan) -> None:
    """Load a chat model, and run a small batch. Other kinds' workloads warm themselves up."""
    if WORKLOADS[plan.workloads[0]].task != "chat":
        return
    await contestant.client.until_ready()
    rng = random.Random(0)
    await asyncio.gather(*(contestant.client.chat(story(rng), 8) for _ in range(2)))


def _record_agreement(contestant: Contestant, first: Contestant) -> None:
    pairs = zip(contestant.replies, first.replies, strict=True)
    matches = [own.strip() == other.strip() for own, other in pairs]
    if matches:
        share = 100 * matches.count(True) / len(matches)
        contestant.figures["the same words as the first server"] = Figure("% of replies", [share])


def _record_memory(contestant: Contestant, name: str, size: int | None) -> None:
    if size:
        contestant.figures[name] = Figure("MB", [size / 2**20])
