"""The real bench: a process that holds the model and times it (`worker/jobs/tune/`).

Command buffers and the number type are fixed when a process starts. For a setup that differs in
those, the process is replaced, so that the weights are never in memory twice.
"""

import contextlib
import dataclasses
import os
import time
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from mlxserve.protocol import wire
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.tuning import (
    BUFFER_VARIABLES,
    COMMAND_BUFFERS,
    Check,
    Checked,
    Choices,
    MakePlan,
    Measure,
    Plan,
    Sample,
    Tuning,
    Workload,
    environment_for,
)
from mlxserve.protocol.verification import Verification
from mlxserve.router.process.job import JobProcess
from mlxserve.router.tuning.race import Setup
from mlxserve.settings.declared import Settings

T = TypeVar("T")


class StoppedError(Exception):
    """The tuning was stopped from outside."""


class ProcessBench:
    """A `Bench` for the model in a folder. Only `stop` may be called from another thread."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder = folder
        self._settings = dataclasses.replace(settings, optimizations=True)
        self._process: JobProcess | None = None
        # What the process was started with.
        self._fixed: tuple[dict[str, str], bool] | None = None
        self._is_stopped = False

    def seconds_spent(self) -> float:
        return time.monotonic()

    def plan(self) -> Plan:
        plan = self._ask(Setup({}), MakePlan(), Plan)
        own = [name for name in BUFFER_VARIABLES if name in os.environ]
        if own and COMMAND_BUFFERS in plan.candidates:
            del plan.candidates[COMMAND_BUFFERS]
            return replace(plan, skipped=plan.skipped | {COMMAND_BUFFERS: f"{own[0]} is set"})
        return plan

    def check(self, choices: Choices, workloads: list[Workload]) -> Checked:
        return self._ask(Setup(choices), Check(choices, workloads), Checked)

    def measure(self, setup: Setup, workload: Workload) -> Sample:
        return self._ask(setup, Measure(setup.choices, workload), Sample)

    def verify(self, setup: Setup) -> str | None:
        checks = []
        try:
            process = self._start("verify", setup)
            process.send(self._open(setup, setup.choices))
            for report in process.messages(Verification):
                checks = report.checks
        except ServeError as error:
            return error.message
        finally:
            self.close()
            self._raise_if_stopped()
        failed = [check.name for check in checks if check.status == "failed"]
        return f"these checks failed: {', '.join(failed)}" if failed else None

    def stop(self) -> None:
        """End the process at once. The call that waits for it raises StoppedError."""
        self._is_stopped = True
        if process := self._process:
            process.kill()

    def close(self) -> None:
        if self._process:
            self._process.close()
        self._process = self._fixed = None

    def _ask(self, setup: Setup, command: object, answer: type[T]) -> T:
        fixed = environment_for(setup.choices), setup.float16
        with contextlib.ExitStack() as on_failure:
            # The device may be in any state after an error, so the next call starts anew.
            on_failure.callback(self._raise_if_stopped)
            on_failure.callback(self.close)
            if self._process is None or fixed != self._fixed:
                self._start("tune", setup).ask(self._open(setup, {}), wire.Loaded)
                self._fixed = fixed
            assert self._process
            result = self._process.ask(command, answer)
            on_failure.pop_all()
        return result

    def _start(self, role: str, setup: Setup) -> JobProcess:
        self.close()
        self._process = JobProcess(role, self._settings, environment_for(setup.choices))
        self._raise_if_stopped()
        return self._process

    def _open(self, setup: Setup, choices: Choices) -> wire.Open:
        settings = self._settings
        if setup.float16:
            settings = dataclasses.replace(settings, dtype="float16")
        return wire.Open(str(self._folder), settings, tuning=Tuning(choices=choices, in_use={}))

    def _raise_if_stopped(self) -> None:
        if self._is_stopped:
            raise StoppedError
