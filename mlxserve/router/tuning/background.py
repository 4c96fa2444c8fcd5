"""A tuning that the server runs for its owner. It has the device to itself, or it stops."""

import asyncio
import logging
from dataclasses import dataclass, field
from typing import Literal

from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.errors import Fault, ServeError, describe
from mlxserve.protocol.tuning import Progress, Tuning
from mlxserve.router.residency.residency import Residency
from mlxserve.router.tuning.bench import StoppedError
from mlxserve.router.tuning.run import TuningRun
from mlxserve.settings.declared import Settings

log = logging.getLogger(__name__)


@dataclass
class TuningStatus:
    """The tuning that is running, or the last one."""

    model: str
    state: Literal["running", "done", "stopped", "failed"] = "running"
    progress: Progress = field(default_factory=lambda: Progress("unloading the models", 0))
    result: Tuning | None = None
    error: str | None = None


class BackgroundTuner:
    """Runs one tuning at a time.

    Its copy of the model is outside the memory limit's accounts, and other work would spoil its
    times. So every model is unloaded first, and a request for any model stops it.
    """

    def __init__(self, residency: Residency) -> None:
        self.status: TuningStatus | None = None
        self._residency = residency
        self._run: TuningRun | None = None
        self._task: asyncio.Task[None] | None = None
        residency.on_worker_start = lambda entry: self._stop(f"a request needed {entry.id}")

    def start(self, entry: Entry, settings: Settings, seconds: float) -> None:
        if self.status and self.status.state == "running":
            raise ServeError(f"{self.status.model} is being tuned already", Fault.BUSY)
        for resident in self._residency.residents:
            if resident.leases:
                message = f"{resident.entry.id} is in use: a tuning needs the server to be idle"
                raise ServeError(message, Fault.BUSY)
        self._run = TuningRun(entry, settings)
        self.status = TuningStatus(entry.id)
        residents = list(self._residency.residents)
        for resident in residents:
            self._residency.dismiss(resident, f"{resident.entry.id} was unloaded")
        exits = [resident.worker.exited for resident in residents]
        self._task = asyncio.create_task(self._tune(self._run, self.status, seconds, exits))

    async def cancel(self) -> None:
        """Stop the tuning if it is running, and forget it."""
        status = self.status
        self._stop("it was cancelled")
        if self._task:
            await asyncio.shield(self._task)
        if self.status is status:
            self.status = None

    def _stop(self, reason: str) -> None:
        if self._run and self.status and self.status.state == "running":
            self.status.error = f"The tuning was stopped, since {reason}"
            self._run.stop()

    async def _tune(
        self, run: TuningRun, status: TuningStatus, seconds: float, exits: list[asyncio.Task[str]]
    ) -> None:
        def report(progress: Progress) -> None:
            status.progress = progress

        try:
            await asyncio.gather(*exits)
            status.result, _ = await asyncio.to_thread(run.run, seconds, report)
            status.state, status.error = "done", None
        except StoppedError:
            status.state = "stopped"
        except Exception as error:
            status.state, status.error = "failed", describe(error)
        finally:
            # This task is cancelled when the server stops, which waits for the thread.
            run.stop()
        log.info("Tuning %s: %s", status.model, status.error or "done")
