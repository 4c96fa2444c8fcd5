"""Runs a turn model, which says whether a speaker who has paused is finished."""

from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol import wire
from mlxserve.protocol.end_of_turn import TurnRequest, TurnVerdict
from mlxserve.router.process.retry import retried
from mlxserve.router.tasks.gate import require
from mlxserve.router.tasks.workers import WorkerClient


async def judge_turn(workers: WorkerClient, entry: Entry, pcm: bytes) -> TurnVerdict:
    """Return the model's verdict on the audio that leads up to a pause."""

    async def attempt() -> TurnVerdict:
        async with workers.connect(entry) as (resident, channel):
            await channel.ask(wire.Prepare(TurnRequest(pcm)), wire.Prepared)
            await workers.ensure_loaded(resident)
            verdict = await channel.ask(wire.Start(), TurnVerdict)
        workers.record_success(entry)
        return verdict

    require(entry, "turn")
    return await retried(attempt)
