"""Runs one task on three threads.

The reader thread takes commands off the socket. The input thread answers those that need no
weights, so that tokenizing never holds up a step. The engine thread loads the model and does all
MLX work.
"""

import contextlib
import dataclasses
import gc
import importlib
import os
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextvars import copy_context

from msgspec.structs import replace

from mlxserve.protocol import wire
from mlxserve.protocol.capabilities import TaskName
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.link import Link, failure
from mlxserve.protocol.notices import collect_notices
from mlxserve.settings.declared import Settings
from mlxserve.system.exhaustion import exhausted
from mlxserve.system.fault_log import log_fault
from mlxserve.system.input_queue import InputJob, InputQueue
from mlxserve.worker.device import Device
from mlxserve.worker.lifecycle import gc_frozen, next_message
from mlxserve.worker.task import Outbox, Task

_FOLDERS: dict[TaskName, str] = {
    "chat": "generate",
    "embedding": "embed",
    "rerank": "embed",
    "speech": "transcribe",
    "tts": "speak",
    "diarization": "diarize",
    "turn": "end_of_turn",
}
# A spare worker imports this task while it waits to be given a model.
_LIKELIEST_TASK: TaskName = "chat"

# How long a load, a step or a write to the disk cache may go on once the front has gone.
_EXIT_SECONDS = 2.0
_NEEDS_NO_WEIGHTS = (
    wire.Prepare | wire.CheckTranscription | wire.Render | wire.Tokenize | wire.Detokenize
)


def _import_task(name: TaskName) -> type[Task[object]]:
    """Import a task on demand, since mlx-audio and mlx-vlm take seconds that others are spared."""
    module = importlib.import_module(f"mlxserve.worker.tasks.{_FOLDERS[name]}.task")
    task: type[Task[object]] = module.TASK
    return task


class Worker:
    """Routes the front's commands to a task, steps it, and reports what comes out."""

    def __init__(self, link: Link, device: Device) -> None:
        self._link = link
        self._device = device
        self._inputs = InputQueue(self._handle_input)
        self._inbox: queue.SimpleQueue[tuple[int, wire.Command] | None] = queue.SimpleQueue()
        self._settings = Settings()
        self._task: Task[object] | None = None
        self._loaded = False
        # By channel: media waiting for its Prepare, and requests waiting for their Start.
        self._attachments: defaultdict[int, dict[bytes, bytes]] = defaultdict(dict)
        self._prepared: dict[int, object] = {}

    def run(self) -> None:
        """Be the engine thread until the front goes.

        MLX's streams and lazy arrays belong to one thread, so this one also opens and loads.
        """
        try:
            _import_task(_LIKELIEST_TASK)
            gc.freeze()
            gc.enable()
            threading.Thread(target=self._inputs.run, name="inputs", daemon=True).start()
            threading.Thread(target=self._read_commands, name="commands", daemon=True).start()
            self._serve()
        except Exception as error:
            resource = exhausted(error)
            if not resource:
                log_fault(error, "the worker")
                raise
            failed = wire.Failed(f"ran out of {resource}", Fault.UNAVAILABLE, None)
            self._link.send([(wire.NO_CHANNEL, failed)])
        finally:
            self._device.release()

    def _serve(self) -> None:
        while True:
            task = self._task if self._loaded else None
            if task and task.busy and self._inbox.empty():
                outbox = Outbox(task.cancel)
                task.step(outbox)
                self._report(task, outbox)
                self._device.after_step()
                continue
            message = next_message(self._inbox, self._device)
            if message is None:
                break
            channel, command = message
            with self._reporting_errors(channel):
                self._handle(channel, command)
        if task:
            task.close()

    def _handle(self, channel: int, command: wire.Command) -> None:
        if isinstance(command, wire.Open):
            self._link.send([(channel, self._open(command))])
        elif self._task and isinstance(command, wire.Load):
            self._link.send([(channel, self._load(self._task))])
        elif self._task and self._loaded:
            self._apply(self._task, channel, command)

    def _open(self, command: wire.Open) -> wire.Opened:
        working_set = self._device.working_set
        memory_limit = command.settings.memory_for(working_set)
        self._settings = settings = dataclasses.replace(command.settings, memory_limit=memory_limit)
        with gc_frozen():
            task_class = _import_task(command.task)
            if not task_class.takes_adapter_and_hostfile and (
                settings.adapter or settings.hostfile
            ):
                flag = "--adapter" if settings.adapter else "--hostfile"
                raise ServeError(f"{flag} is only for a chat model", Fault.UNSUPPORTED, "model")
            self._task = task_class(replace(command, settings=settings), self._device)
        return replace(self._task.describe(), working_set=working_set)

    def _load(self, task: Task[object]) -> wire.Loaded:
        with gc_frozen():
            loaded = task.load(self._link)
        self._device.settle(self._settings.memory_bytes, self._settings.wired_limit)
        self._loaded = True
        return replace(loaded, on_gpu=not self._device.is_cpu)

    def _apply(self, task: Task[object], channel: int, command: wire.Command) -> None:
        outbox = Outbox(task.cancel)
        match command:
            case wire.Start():
                # It is missing if it was cancelled on its way here. The front still wants a report.
                request = self._prepared.pop(channel, None)
                if request is not None:
                    task.add(channel, request, outbox)
            case wire.Cancel():
                task.cancel(channel)
            case wire.SetCacheBudget(size):
                task.set_cache_budget(size)
            case _:
                task.feed(channel, command)
        self._report(task, outbox)

    def _report(self, task: Task[object], outbox: Outbox) -> None:
        stats = replace(task.stats(), peak_memory_bytes=self._device.peak_memory())
        self._link.send(outbox.answers, stats)

    def _read_commands(self) -> None:
        """The reader thread."""
        try:
            for channel, command, size in self._link.commands():
                self._route(channel, command, size)
                # Or a large one would stay in memory until the next.
                del command
        finally:
            self._inbox.put(None)
            time.sleep(_EXIT_SECONDS)
            os._exit(1)

    def _route(self, channel: int, command: wire.Command, size: int) -> None:
        """Pass a command to its thread. A Cancel takes effect at once, ahead of any queue."""
        if isinstance(command, wire.Attach):
            self._attachments[channel][command.digest] = command.content
            self._link.send([(channel, wire.Accepted())])
        elif isinstance(command, _NEEDS_NO_WEIGHTS):
            self._inputs.put(channel, command, size, self._attachments.pop(channel, {}))
        else:
            if isinstance(command, wire.Cancel):
                self._inputs.cancel(channel)
                self._prepared.pop(channel, None)
                self._attachments.pop(channel, None)
            self._inbox.put((channel, command))

    def _handle_input(self, job: InputJob) -> None:
        """The input thread's work for one command."""
        with self._reporting_errors(job.channel):
            command = job.command
            job.check()
            assert self._task
            if isinstance(command, wire.Prepare):
                # A small job may pass this one on the same thread, and has notices of its own.
                answer: wire.Answer = copy_context().run(self._prepare, self._task, job, command)
            else:
                answer = self._task.query(command)
            self._link.send([(job.channel, answer)])

    def _prepare(self, task: Task[object], job: InputJob, command: wire.Prepare) -> wire.Prepared:
        notices = collect_notices()
        self._prepared[job.channel], prompt_tokens = task.prepare(command, job.attachments)
        # A Cancel from now on finds the request in the table. An earlier one has marked the job.
        if job.cancelled:
            self._prepared.pop(job.channel, None)
        return wire.Prepared(prompt_tokens, notices)

    @contextlib.contextmanager
    def _reporting_errors(self, channel: int) -> Iterator[None]:
        try:
            yield
        # A panic in a library that is written in Rust is no `Exception`.
        except BaseException as error:
            self._link.send([(channel, failure(error))])
