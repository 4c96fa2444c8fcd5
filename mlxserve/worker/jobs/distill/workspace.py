"""The folder of an unfinished training, from which it resumes, and the finished head beside it."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import mlx.core as mx
import msgspec

from mlxserve.hub.checkpoint.drafters import TRAINED_FORMAT
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.training import WORK_FOLDER
from mlxserve.system.files import atomic_write, try_lock
from mlxserve.worker.jobs.distill.corpus import Corpus, write_tensors

# Answering stops before the disk is full, to leave room for the head and its optimizer.
_SPARE_DISK_BYTES = 2**32


class State(msgspec.Struct):
    """What a training has done, besides its answers and its weights."""

    format: int
    # The fingerprint of the model that it is for.
    target: str
    answering_seconds: float = 0.0
    training_seconds: float = 0.0
    steps: int = 0
    # The head's config.json, once answering is over.
    config: dict[str, Any] | None = None


class Workspace:
    """One process has it at a time. It holds the user's prompts, so only they may read it."""

    def __init__(self, output: Path, target: str) -> None:
        self._output = output
        self._folder = output / WORK_FOLDER
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = os.open(self._folder, os.O_RDONLY)
        if not try_lock(self._lock):
            raise ServeError(f"another train-drafter is writing to {output}")
        self._state_file = self._folder / "state.json"
        self._checkpoint = self._folder / "checkpoint.safetensors"
        self.state = State(TRAINED_FORMAT, target)
        try:
            if self._state_file.exists():
                self.state = msgspec.json.decode(self._state_file.read_bytes(), type=State)
            self.corpus = Corpus(self._folder)
        except (msgspec.DecodeError, ValueError, RuntimeError) as error:
            raise self._unusable(f"is damaged ({error})") from None
        if (self.state.format, self.state.target) != (TRAINED_FORMAT, target):
            raise self._unusable("was begun for another model, or by another version")
        self.save()

    @property
    def has_room(self) -> bool:
        return shutil.disk_usage(self._folder).free > _SPARE_DISK_BYTES

    def checkpoint(self) -> dict[str, mx.array] | None:
        if not self._checkpoint.exists():
            return None
        tensors: Any = mx.load(str(self._checkpoint))
        return dict(tensors)

    def save(self, checkpoint: dict[str, mx.array] | None = None) -> None:
        if checkpoint:
            write_tensors(self._checkpoint, checkpoint)
        _write(self._state_file, msgspec.json.encode(self.state))

    def write_head(self, config: dict[str, Any], weights: dict[str, mx.array]) -> None:
        """Write the head. Its config comes last, and makes it a drafter."""
        (self._output / "config.json").unlink(missing_ok=True)
        write_tensors(self._output / "model.safetensors", weights)
        _write(self._output / "config.json", json.dumps(config).encode())

    def remove(self) -> None:
        """Leave only the head. Until then, the training resumes from whatever stage it was in."""
        shutil.rmtree(self._folder)

    def _unusable(self, cause: str) -> ServeError:
        return ServeError(f"the training in {self._folder} {cause}: remove it to start anew")


def _write(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)
