"""The worker's three threads. One reads commands, one prepares prompts, and one owns MLX."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from mlxserve.core import wire
from mlxserve.worker.intake import Intake
from mlxserve.worker.link import Link, failure
from mlxserve.worker.platform import Device
from mlxserve.worker.service import Service

# How long the engine stays idle before it returns freed buffers to the system.
_REST_SECONDS = 1.0
# How long a load or a step may go on once the front has gone.
_EXIT_SECONDS = 2.0
_FOR_THE_ENGINE = wire.Open | wire.Load | wire.Start


class Worker:
    def __init__(self, link: Link, device: Device) -> None:
        self._link = link
        self._device = device
        self._side_thread = ThreadPoolExecutor(1, "prompts")
        self._inbox: queue.SimpleQueue[tuple[int, wire.Command] | None] = queue.SimpleQueue()
        self._intake: Intake | None = None
        self._service: Service | None = None

    def run(self) -> None:
        """Load and run on the calling thread, for MLX's streams and lazy arrays belong to one."""
        threading.Thread(target=self._read_commands, name="commands", daemon=True).start()
        try:
            while True:
                if self._service and self._service.engine.busy and self._inbox.empty():
                    self._service.step()
                elif message := self._next_command():
                    self._obey(*message)
                else:
                    return
        finally:
            self._device.release()

    def _next_command(self) -> tuple[int, wire.Command] | None:
        try:
            return self._inbox.get(timeout=_REST_SECONDS)
        except queue.Empty:
            if self._service:
                self._device.rest()
            return self._inbox.get()

    def _obey(self, channel: int, command: wire.Command) -> None:
        match command:
            # Opening imports model code, whose arrays must belong to this thread too.
            case wire.Open(path, settings):
                with self._reporting(channel):
                    self._intake = Intake(path, settings, self._device.is_cpu)
                    self._link.send([(channel, self._intake.describe())])
            case wire.Load() if self._intake:
                with self._reporting(channel):
                    self._service = Service(self._intake, self._device, self._link)
                    self._link.send([(channel, self._service.describe())])
            case wire.Start() if self._intake and self._service:
                self._service.start(channel, self._intake.prepared.pop(channel, None))
            case wire.Cancel() if self._service:
                self._service.close(channel)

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
