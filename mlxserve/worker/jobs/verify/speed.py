"""The speed table: one run of each workload, with log-probabilities on and drafts off."""

from mlxserve.protocol.verification import Speed
from mlxserve.worker.jobs.verify.harness import Completion, Harness
from mlxserve.worker.jobs.verify.prompts import Prompts
from mlxserve.worker.jobs.verify.reference import Expected

_STREAMS = 8


def alone_speeds(
    short: tuple[Completion, Expected], long: tuple[Completion, Expected]
) -> list[Speed]:
    """The speeds of two completions that ran by themselves."""
    completion, expected = long
    count, seconds = len(completion.prompt), completion.times[0] - completion.began
    speeds = [
        Speed(f"prefill of {count} tokens", count / seconds, count / expected.prefill_seconds)
    ]
    for completion, expected in (short, long):
        steps, seconds = len(completion.reply) - 1, completion.times[-1] - completion.times[0]
        workload = f"decode after {len(completion.prompt)} tokens"
        speeds.append(Speed(workload, steps / seconds, steps / expected.decode_seconds))
    return speeds


def batch_speeds(harness: Harness, prompts: Prompts) -> list[Speed]:
    """The speed of several streams while they all decode. Empty if they never did."""
    count = min(_STREAMS, harness.engine.scheduler.limits.max_batch)
    if count == 1:
        return []
    streams = [harness.add(prompts.new(len(prompts.short[0]))) for _ in range(count)]
    harness.run()
    start = max(stream.times[0] for stream in streams)
    end = min(stream.times[-1] for stream in streams)
    tokens = sum(1 for stream in streams for moment in stream.times if start < moment <= end)
    if not tokens:
        return []
    return [Speed(f"decode of {count} streams", tokens / (end - start))]
