"""Stores the results of `mlxserve tune`, each for a chip, a version of MLX and a model's shape."""

import hashlib
import json
import logging
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.errors import ServeError, plain_cause
from mlxserve.protocol.tuning import Tuning
from mlxserve.settings.declared import Settings
from mlxserve.system.files import atomic_write
from mlxserve.system.machine import chip

log = logging.getLogger(__name__)

# Change this if a field, or an optimization's choice, comes to mean something else.
FORMAT = 1
_FOLDER = "tunings"
# A choice is a number of tokens, layers or megabytes, and may become the size of an array.
_MAX_CHOICE = 2**14
# The words in a config.json that decide what is computed. Its numbers and flags all count.
_SHAPE_WORDS = {"model_type", "dtype", "torch_dtype", "mode", "quant_method", "layer_types"}


class _Header(msgspec.Struct):
    format: int


class _Record(_Header):
    chip: str
    mlx: str
    tuning: Tuning


class UnusableTuningError(Exception):
    """A stored tuning is stale or damaged."""


def tuning_for(entry: Entry, settings: Settings) -> Tuning | None:
    """The tuning to run a model with. One that cannot be used costs a line in the log."""
    if not settings.optimizations or settings.hostfile or entry.task != "chat":
        return None
    try:
        return read_tuning(entry, settings)
    except UnusableTuningError as error:
        log.warning("The tuning of %s is ignored: %s. Run `mlxserve tune` again", entry.id, error)
        return None


def read_tuning(entry: Entry, settings: Settings) -> Tuning | None:
    """The stored tuning of a model, if it has one. Raises if that is of no use."""
    try:
        if not _store(settings).is_dir():
            return None
        content = tuning_file(entry, settings).read_bytes()
        stored_format = msgspec.json.decode(content, type=_Header).format
        if stored_format != FORMAT:
            raise UnusableTuningError(
                f"its format is {stored_format}, which needs a newer mlxserve"
            )
        record = msgspec.json.decode(content, type=_Record)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UnusableTuningError(f"its file cannot be read ({plain_cause(error)})") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UnusableTuningError(f"its file is damaged ({plain_cause(error)})") from None
    if record.mlx != version("mlx"):
        raise UnusableTuningError(f"it is for MLX {record.mlx}, and this is {version('mlx')}")
    choices_are_sane = all(0 <= choice <= _MAX_CHOICE for choice in record.tuning.choices.values())
    if not choices_are_sane or record.tuning.extra_bytes < 0:
        raise UnusableTuningError("its file is damaged (a number is out of range)")
    return record.tuning


def prepare_store(settings: Settings) -> None:
    """Make the folder. One that cannot be written is then found before the work is done."""
    store = _store(settings)
    try:
        store.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        store.mkdir(exist_ok=True)
        tempfile.TemporaryFile(dir=store).close()
    except OSError as error:
        raise _unwritable(error) from None


def save_tuning(entry: Entry, settings: Settings, tuning: Tuning) -> Path:
    path = tuning_file(entry, settings)
    record = _Record(FORMAT, chip(), version("mlx"), tuning)
    prepare_store(settings)
    try:
        with atomic_write(path, sync=True) as file:
            file.write(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
    except OSError as error:
        raise _unwritable(error) from None
    return path


def copy_tunings(settings: Settings, cache_dir: Path) -> None:
    """Give the stored tunings to a server that has a cache folder of its own."""
    if _store(settings).is_dir():
        shutil.copytree(_store(settings), cache_dir / _FOLDER, dirs_exist_ok=True)


def tuning_file(entry: Entry, settings: Settings) -> Path:
    """Its name leaves out the weights' values, so a model's fine-tunes share one tuning."""
    key = chip(), entry.memory(settings).float32, _shape(entry.checkpoint.config)
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return _store(settings) / f"{digest[:32]}.json"


def _shape(table: dict[str, Any]) -> dict[str, Any]:
    """A config without what differs between fine-tunes: names, versions and special tokens."""
    shape: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            shape[key] = _shape(value)
        elif key in _SHAPE_WORDS or (isinstance(value, int) and not key.endswith("_id")):
            shape[key] = value
    return shape


def _store(settings: Settings) -> Path:
    return Path(settings.cache_dir).expanduser().absolute() / _FOLDER


def _unwritable(error: OSError) -> ServeError:
    return ServeError(f"a tuning cannot be stored under --cache-dir: {plain_cause(error)}")
