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
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from mlxserve.core import wire
from mlxserve.core.capabilities import TaskName
from mlxserve.core.errors import Fault, ServeError
from mlxserve.worker.device import Device
from mlxserve.worker.generate.input_processor import InputProcessor
from mlxserve.worker.generate.task import Service
from mlxserve.worker.link import Link, failure

# mlx-audio and mlx-vlm take seconds to import, which a text model is spared.
if TYPE_CHECKING:
    from mlxserve.worker.embed.input_processor import EmbedInputProcessor
    from mlxserve.worker.embed.task import EncoderService
    from mlxserve.worker.transcribe.input_processor import TranscribeInputProcessor
    from mlxserve.worker.transcribe.task import SpeechService

    AnyIntake = InputProcessor | TranscribeInputProcessor | EmbedInputProcessor
    AnyService = Service | SpeechService | EncoderService

T = TypeVar("T")

# How long the engine stays idle before it returns freed buffers to the system.
_REST_SECONDS = 1.0
# How long a load, a step or a write to the disk cache may go on once the front has gone.
_EXIT_SECONDS = 2.0
_FOR_THE_ENGINE = wire.Open | wire.Load | wire.SetCacheBudget | wire.Start | wire.SpeechCommand


class Worker:
    def __init__(self, link: Link, device: Device) -> None:
        self._link = link
        self._device = device
        self._side_thread = ThreadPoolExecutor(1, "prompts")
        self._inbox: queue.SimpleQueue[tuple[int, wire.Command] | None] = queue.SimpleQueue()
        self._task: TaskName = "chat"
        self._intake: AnyIntake | None = None
        self._service: AnyService | None = None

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
            case wire.Open(_, settings, task):
                self._task = task
                working_set = self._device.working_set
                settings = dataclasses.replace(
                    settings, memory_limit=settings.memory_for(working_set)
                )
                with for_good():
                    self._intake = _open(replace(command, settings=settings), self._device.is_cpu)
                opened = replace(self._intake.describe(), working_set=working_set)
                self._link.send([(channel, opened)])
            case wire.Load() if self._intake:
                with for_good():
                    self._service = _load(self._intake, self._task, self._device, self._link)
                loaded = replace(self._service.describe(), on_gpu=not self._device.is_cpu)
                self._link.send([(channel, loaded)])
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


def _open(command: wire.Open, on_cpu: bool) -> "AnyIntake":
    path, settings = command.path, command.settings
    if command.task == "chat":
        return InputProcessor(path, settings, on_cpu)
    if settings.adapter or settings.hostfile:
        flag = "--adapter" if settings.adapter else "--hostfile"
        raise ServeError(f"{flag} is only for a chat model", Fault.UNSUPPORTED, "model")
    if command.task == "speech":
        from mlxserve.worker.transcribe.input_processor import TranscribeInputProcessor

        return TranscribeInputProcessor(path, settings, on_cpu)
    from mlxserve.worker.embed.input_processor import EmbedInputProcessor

    return EmbedInputProcessor(path, settings, command.task, on_cpu)


def _load(intake: Any, task: TaskName, device: Device, link: Link) -> "AnyService":
    if task == "chat":
        return Service(intake, device, link)
    if task == "speech":
        from mlxserve.worker.transcribe.task import SpeechService

        return SpeechService(intake, device, link)
    from mlxserve.worker.embed.task import EncoderService

    return EncoderService(intake, device, link)
