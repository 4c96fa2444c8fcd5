"""Decides where a quantized copy of a model goes, and makes it appear whole or not at all.

The quantizing itself needs MLX, and is in `worker/jobs/convert.py`.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import msgspec

from mlxserve.hub.catalog.catalog import converted_folder
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.inspect import inspect_checkpoint, is_checkpoint
from mlxserve.hub.names import HUB_PREFIX, short_name
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.settings.declared import Settings
from mlxserve.system.files import locked


class Conversion(msgspec.Struct):
    """What the converting process is asked to do."""

    source: str
    # It does not exist yet. Its parent is a hidden folder that belongs to this conversion.
    destination: str
    bits: int
    group_size: int
    trust_remote_code: bool


def require_convertible(entry: Entry) -> None:
    """Refuse a model that the converters cannot quantize."""
    entry.require_runnable()
    checkpoint = entry.checkpoint
    if checkpoint.fault:
        raise ServeError(checkpoint.fault, Fault.BROKEN_CHECKPOINT)
    if entry.task != "chat":
        raise ServeError(
            f"convert takes text and vision models, and {entry.id}'s task is {entry.task}"
        )
    if checkpoint.config.get("quantization"):
        raise ServeError(
            f"{entry.id} is already quantized ({checkpoint.precision}): convert its original"
        )


def default_output(entry: Entry, bits: int, settings: Settings) -> Path:
    """A place for the result that `list` and `serve` look in."""
    name = f"{short_name(entry.id).replace('/', '-')}-{bits}bit"
    served = [Path(folder).expanduser() for folder in settings.models_dir]
    for folder in served or [converted_folder()]:
        # A models folder may itself be one model, and then nothing inside it is listed.
        if not folder.name.startswith(HUB_PREFIX) and not is_checkpoint(list(folder.glob("[!.]*"))):
            return folder / name
    raise ServeError("each --models-dir is a single model, so name a new folder with --output")


def require_absent(output: Path) -> None:
    if os.path.lexists(output):
        raise ServeError(
            f"{output} already exists, and is never overwritten: name another --output"
        )


@contextlib.contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yield a hidden path to write a checkpoint to. It becomes `output` if the block succeeds."""

    def refuse() -> NoReturn:
        raise ServeError(f"another conversion is writing {output}")

    require_absent(output)
    # Beside the output, so that one rename moves it. Scans skip hidden folders.
    hidden = output.with_name(f".{output.name}.converting")
    try:
        hidden.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ServeError(f"{output} cannot be written ({error.strerror})") from None
    with locked(hidden, refuse):
        destination = hidden / "model"
        # Only a power cut leaves this.
        shutil.rmtree(destination, ignore_errors=True)
        try:
            yield destination
            fault = inspect_checkpoint(destination, task="chat").fault
            if fault:
                raise ServeError(f"the converter's result was not kept: {fault}")
            require_absent(output)
            destination.rename(output)
        finally:
            shutil.rmtree(hidden, ignore_errors=True)
