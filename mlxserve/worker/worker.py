"""The worker's three threads. One reads commands, one prepares prompts, and one owns MLX."""

import contextlib
import dataclasses
import gc
import os
import queue
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from mlxserve.core import wire
from mlxserve.core.settings import Settings
from mlxserve.worker.intake import Intake
from mlxserve.worker.link import Link, failure
from mlxserve.worker.platform import Device
from mlxserve.worker.service import Service

# mlx-audio takes seconds to import, which a chat model is spared.
if TYPE_CHECKING:
    from mlxserve.worker.speech.intake import SpeechIntake
    from mlxserve.worker.speech.service import SpeechService

T = TypeVar("T")

# How long the engine stays idle before it returns freed buffers to the system.
_REST_SECONDS = 1.0
# How long a load, a step or a write to the disk cache may go on once the front has gone.
_EXIT_SECONDS = 2.0
_FOR_THE_ENGINE = wire.Open | wire.Load | wire.Allow | wire.Start | wire.SpeechCommand


class Worker:
    def __init__(self, link: Link, device: Device) -> None:
        self._link = link
        self._device = device
        self._side_thread = ThreadPoolExecutor(1, "prompts")
        self._inbox: queue.SimpleQueue[tuple[int, wire.Command] | None] = queue.SimpleQueue()
        self._intake: Intake | SpeechIntake | None = None
        self._service: Service | SpeechService | None = None

    def run(self) -> None:
        """Load and run on the calling thread, for MLX's streams and lazy arrays belong to one."""
        gc.freeze()
        gc.enable()
        threading.Thread(target=self._read_commands, name="commands", daemon=True).start()
        try:
            while True:
                if self._service and self._service.busy and self._inbox.empty():
                    self._service.step()
                elif message := next_message(self._inbox, self._device):
                    with self._reporting(message[0]):
                        self._obey(*message)
                else:
                    break
            if isinstance(self._service, Service):
                self._service.close()
        finally:
            self._device.release()

    def _obey(self, channel: int, command: wire.Command) -> None:
        match command:
            # Opening imports model code, whose arrays must belong to this thread too.
            case wire.Open(path, settings, task):
                working_set = self._device.working_set
                settings = dataclasses.replace(
                    settings, memory_limit=settings.memory_for(working_set)
                )
                with for_good():
                    self._intake = _open(path, settings, task == "speech", self._device.is_cpu)
                opened = replace(self._intake.describe(), working_set=working_set)
                self._link.send([(channel, opened)])
            case wire.Load() if self._intake:
                with for_good():
                    self._service = _load(self._intake, self._device, self._link)
                self._link.send([(channel, self._service.describe())])
            case _ if self._service:
                self._service.obey(channel, command)

    def _read_commands(self) -> None:
        try:
            for channel, command in self._link.commands():
                if isinstance(command, _FOR_THE_ENGINE | wire.Cancel):
                    self._inbox.put((channel, command))
                if not isinstance(command, _FOR_THE_ENGINE):
                    self._side_thread.submit(self._answer, channel, command)
        finally:
            self._inbox.put(None)
            time.sleep(_EXIT_SECONDS)
            os._exit(1)

    def _answer(self, channel: int, command: wire.Command) -> None:
        with self._reporting(channel):
            if self._intake and (answer := self._intake.answer(channel, command)) is not None:
                self._link.send([(channel, answer)])

    @contextlib.contextmanager
    def _reporting(self, channel: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._link.send([(channel, failure(error))])


def next_message(inbox: queue.SimpleQueue[T], device: Device) -> T:
    try:
        return inbox.get(timeout=_REST_SECONDS)
    except queue.Empty:
        device.rest()
        return inbox.get()


@contextlib.contextmanager
def for_good() -> Iterator[None]:
    """Libraries and models are a million objects that stay. Each search for garbage among them
    would slow a load, or later stall every stream.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def _open(path: str, settings: Settings, speech: bool, on_cpu: bool) -> "Intake | SpeechIntake":
    if not speech:
        return Intake(path, settings, on_cpu)
    from mlxserve.worker.speech.intake import SpeechIntake

    return SpeechIntake(path, settings, on_cpu)


def _load(intake: "Intake | SpeechIntake", device: Device, link: Link) -> "Service | SpeechService":
    if isinstance(intake, Intake):
        return Service(intake, device, link)
    from mlxserve.worker.speech.service import SpeechService

    return SpeechService(intake, device, link)
