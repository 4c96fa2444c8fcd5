"""Finds the adapter that a request names. This runs on the input thread, and reads no weights."""

import hashlib
import json
import logging
import math
from pathlib import Path

from mlxserve.hub.checkpoint.adapter import Adapter, inspect_adapter
from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.files import broken, read_header, shown
from mlxserve.hub.checkpoint.memory import MemoryEstimate
from mlxserve.models.lora.handle import Lora
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.request import AdapterRef
from mlxserve.settings.declared import Settings
from mlxserve.settings.units import format_size
from mlxserve.system.input_queue import yield_point

log = logging.getLogger(__name__)

_HASHED_BYTES = 2**22


def open_own_adapter(checkpoint: Checkpoint, settings: Settings) -> Adapter | None:
    """The adapter of the `adapter` setting, which every request to this worker gets."""
    if not settings.adapter:
        return None
    _require_unsharded(settings)
    files = inspect_adapter(Path(settings.adapter[0]))
    files.require_usable(checkpoint)
    return files


def _require_unsharded(settings: Settings) -> None:
    if settings.hostfile:
        raise ServeError("--adapter cannot be used with --hostfile", Fault.UNSUPPORTED, "model")


class AdapterFinder:
    """The latest version of each adapter that has been asked for."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: Settings,
        memory: MemoryEstimate,
        own: Adapter | None,
    ) -> None:
        self._checkpoint = checkpoint
        self._settings = settings
        self._memory = memory
        self._latest: dict[str, Lora] = {}
        self._versions: dict[str, tuple[int, int]] = {}
        # The stamp of the broken files that were last warned of, by folder.
        self._warned: dict[str, int] = {}
        self.own = self._open(own) if own and own.updates else None

    def find(self, ref: AdapterRef | None) -> Lora | None:
        """A request's adapter, as its files are now."""
        if ref is None:
            return self.own
        _require_unsharded(self._settings)
        known = self._latest.get(ref.folder)
        files = inspect_adapter(Path(ref.folder))
        version = _version(files)
        if known and self._versions[ref.folder] == version:
            return known
        if known and known.is_loaded and files.fault:
            # As while a training run saves it.
            if self._warned.get(ref.folder) != files.stamp:
                log.warning("An adapter goes on with its old weights: %s", files.fault)
            self._warned[ref.folder] = files.stamp
            return known
        files.require_usable(self._checkpoint)
        if not files.shares_weights:
            name = next(iter(files.replacements))
            raise broken(files.file, f"replaces {name}, and so cannot share the model's weights")
        adapter = self._open(files)
        self._require_room(adapter)
        # A small request may have passed this one on the input thread, and opened it too.
        known = self._latest.get(ref.folder)
        if known and self._versions[ref.folder] == version:
            return known
        self._latest[ref.folder] = adapter
        self._versions[ref.folder] = version
        if known:
            known.is_superseded = True
        return adapter

    def _open(self, files: Adapter) -> Lora:
        try:
            return Lora(files, _content_key(files), self._estimate_size(files))
        except OSError as error:
            raise broken(files.file, f"cannot be read ({error.strerror})") from None

    def _estimate_size(self, files: Adapter) -> int:
        tensors = read_header(files.file)[0]
        names = tensors.keys() - files.replacements.values()
        is_float32 = self._memory.float32 or self._checkpoint.precision == "float32"
        return sum(math.prod(tensors[name]["shape"]) for name in names) * (4 if is_float32 else 2)

    def _require_room(self, adapter: Lora) -> None:
        room = max(self._settings.memory_bytes - self._memory.load_bytes, 0)
        if adapter.size > room:
            raise ServeError(
                f"{shown(adapter.files.file)} needs {format_size(adapter.size)} of memory, and its "
                f"model leaves {format_size(room)} (--memory-limit)",
                Fault.TOO_LARGE,
            )


def _version(files: Adapter) -> tuple[int, int]:
    """Its stamp, and its weights' ctime, which shows a copy that kept their size and their mtime.

    A backup changes that too, but only costs a load: the key is the same, so the prefixes stay.
    """
    try:
        return files.stamp, files.file.stat().st_ctime_ns
    except OSError:
        return files.stamp, 0


def _content_key(files: Adapter) -> str:
    """A hash of all that it holds. An adapter is small enough to read whole, unlike a model."""
    digest = hashlib.sha256(json.dumps(files.config, sort_keys=True).encode())
    with files.file.open("rb") as stream:
        while block := stream.read(_HASHED_BYTES):
            digest.update(block)
            yield_point()
    return digest.hexdigest()
