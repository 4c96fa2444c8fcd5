"""One model that can be served, as far as its files tell."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlxserve.core.capabilities import WITH_ADAPTER, TaskName, UnsupportedInputs
from mlxserve.core.config import Config
from mlxserve.core.errors import ServeError
from mlxserve.core.footprint import fitting_context, kv_element_bytes, kv_elements_per_token
from mlxserve.core.model_config import precision
from mlxserve.core.settings import Settings
from mlxserve.hub.detect import ENCODERS, input_length, task_of, unsupported_inputs
from mlxserve.hub.files import read_json, weight_files


@dataclass
class Entry:
    id: str
    # The folder's own links are resolved, its files' are not: in a hub cache they lead to blobs.
    path: Path
    aliases: list[str] = field(default_factory=list)
    created: int = 0
    context_length: int | None = None
    # Differs once any of its files has changed.
    stamp: int = 0
    task: TaskName = "chat"
    family: str = ""
    precision: str | None = None
    stored_bytes: int = 0
    kv_elements_per_token: int = 0
    unsupported_inputs: UnsupportedInputs = field(
        default_factory=lambda: unsupported_inputs(Path(), {})
    )
    # A LoRA adapter's folder, applied to the weights at `path`.
    adapter: Path | None = None
    base_names: list[str] = field(default_factory=list)

    @classmethod
    def at(cls, name: str, folder: Path) -> "Entry":
        entry = cls(name, folder.resolve(), [], int(folder.stat().st_mtime))
        entry.stamp = _stamp(folder)
        # A broken one is still listed, and a request for it names the fault.
        with contextlib.suppress(ServeError):
            config = read_json(folder / "config.json")
            entry.task = task_of(name, folder, config)
            entry.context_length = input_length(folder, config)
            entry.family = str(config.get("model_type") or "")
            entry.precision = precision(config)
            entry.unsupported_inputs = unsupported_inputs(folder, config)
            entry.kv_elements_per_token = (
                0 if entry.family in ENCODERS else kv_elements_per_token(config)
            )
            entry.stored_bytes = sum(file.stat().st_size for file in weight_files(folder))
        return entry

    @property
    def names(self) -> list[str]:
        return [self.id, *self.aliases]

    @property
    def key(self) -> tuple[Path, Path | None]:
        """What tells one served model from another."""
        return self.path, self.adapter

    def settings(self, config: Config) -> Settings:
        """Of all the adapters that are named for a model, each entry has only its own."""
        own = (str(self.adapter),) if self.adapter else ()
        return replace(config.settings(self.names, self.base_names), adapter=own)

    def usable_context(self, settings: Settings, memory: int) -> int | None:
        """An estimate, for a model that no worker has opened."""
        token_bytes = self.kv_elements_per_token * kv_element_bytes(2, settings.kv_bits)
        fitting = fitting_context(memory, self.stored_bytes, token_bytes)
        limits = (self.context_length, settings.context_length, not settings.hostfile and fitting)
        return min(filter(None, limits), default=None)

    def adapted(self, folder: Path) -> "Entry":
        """A broken adapter is still listed, and a request for it names the fault."""
        stamp = None
        with contextlib.suppress(OSError):
            stamp = _stamp(folder)
        return replace(
            self,
            id=f"{self.id}:{folder.name}",
            aliases=[f"{alias}:{folder.name}" for alias in self.aliases],
            stamp=hash((self.stamp, stamp)),
            unsupported_inputs=WITH_ADAPTER,
            adapter=folder,
            base_names=self.names,
        )


def _stamp(folder: Path) -> int:
    files = ((file.name, file.stat()) for file in sorted(folder.iterdir()) if file.is_file())
    return hash(tuple((name, each.st_size, each.st_mtime_ns) for name, each in files))


def with_adapters(entries: Iterable[Entry], config: Config) -> list[Entry]:
    """Each model, and after it one for each of its adapters."""
    listed = []
    for entry in entries:
        folders = dict.fromkeys(map(_absolute, config.settings(entry.names).adapter))
        listed += [entry, *map(entry.adapted, folders)]
    return listed


def _absolute(name: str) -> Path:
    """No link is resolved, so that a link can give an adapter another name."""
    return Path(os.path.normpath(Path(name).expanduser().absolute()))
