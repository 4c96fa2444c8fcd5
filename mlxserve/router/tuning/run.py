"""One run of the tuner on a real model, for the command and for the page."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.tunings import prepare_store, save_tuning
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.tuning import Progress, Tuning
from mlxserve.router.tuning.bench import ProcessBench
from mlxserve.router.tuning.search import Search
from mlxserve.settings.declared import Settings


class TuningRun:
    """Nothing is stored before its end, so one that is interrupted leaves the old result."""

    def __init__(self, entry: Entry, settings: Settings) -> None:
        """Raises if this model cannot be tuned, or its result could not be stored."""
        entry.require_runnable()
        if entry.task != "chat":
            message = f"only chat models can be tuned, and {entry.id}'s task is {entry.task}"
            raise ServeError(message, Fault.UNSUPPORTED, "model")
        if settings.hostfile:
            message = "a model that is sharded by --hostfile cannot be tuned"
            raise ServeError(message, Fault.UNSUPPORTED, "model")
        prepare_store(settings)
        self._entry, self._settings = entry, settings
        self._bench = ProcessBench(entry.path, settings)

    def run(self, seconds: float, report: Callable[[Progress], None]) -> tuple[Tuning, Path]:
        """Measure, and store the result. Returns it and its file."""
        with contextlib.closing(self._bench):
            tuning = Search(self._bench, seconds, report).run()
        return tuning, save_tuning(self._entry, self._settings, tuning)

    def stop(self) -> None:
        """From another thread, make `run` raise StoppedError."""
        self._bench.stop()
