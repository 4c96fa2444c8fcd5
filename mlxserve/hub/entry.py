"""A servable model as the catalog lists it: a checkpoint, or a checkpoint with a LoRA adapter."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlxserve.core.capabilities import WITH_ADAPTER, TaskName, UnsupportedInputs
from mlxserve.core.config import Config
from mlxserve.core.footprint import fitting_context, kv_element_bytes
from mlxserve.core.settings import Settings
from mlxserve.hub.detect import text_only
from mlxserve.hub.inspect import Depth, inspect_checkpoint


@dataclass
class Entry:
    """A model's names, its folder, and what its files say about it."""

    id: str
    # Links to the folder are resolved. Its files are not, since in a Hub cache they link to blobs.
    path: Path
    aliases: list[str] = field(default_factory=list)
    created: int = 0
    context_length: int | None = None
    # A hash of its files' names, sizes and times, to notice that they have changed.
    stamp: int = 0
    task: TaskName = "chat"
    family: str = ""
    precision: str | None = None
    stored_bytes: int = 0
    kv_elements_per_token: int = 0
    unsupported_inputs: UnsupportedInputs = field(default_factory=text_only)
    # A LoRA adapter's folder, applied to the weights at `path`.
    adapter: Path | None = None
    # For an adapter, the names of the model that it adapts.
    base_names: list[str] = field(default_factory=list)

    @classmethod
    def at(cls, name: str, folder: Path) -> "Entry":
        """The entry for a folder. A broken checkpoint is listed too, so a request can say why."""
        stamp = _stamp(folder)
        verdict = inspect_checkpoint(folder, Depth.CONFIG, name)
        return cls(
            name,
            folder.resolve(),
            created=int(folder.stat().st_mtime),
            context_length=verdict.context_length,
            stamp=stamp,
            task=verdict.task,
            family=verdict.family,
            precision=verdict.precision,
            stored_bytes=verdict.stored_bytes,
            kv_elements_per_token=verdict.kv_elements_per_token,
            unsupported_inputs=verdict.unsupported_inputs,
        )

    @property
    def names(self) -> list[str]:
        return [self.id, *self.aliases]

    @property
    def key(self) -> tuple[Path, Path | None]:
        """The identity of a served model, whatever name it goes by."""
        return self.path, self.adapter

    def settings(self, config: Config) -> Settings:
        """This model's settings, in which `adapter` holds only this entry's own adapter."""
        own = (str(self.adapter),) if self.adapter else ()
        return replace(config.settings(self.names, self.base_names), adapter=own)

    def usable_context(self, settings: Settings, memory: int) -> int | None:
        """Estimate the context length within `memory`, for a model that no worker has opened."""
        token_bytes = self.kv_elements_per_token * kv_element_bytes(2, settings.kv_bits)
        fitting = fitting_context(memory, self.stored_bytes, token_bytes)
        limits = (self.context_length, settings.context_length, not settings.hostfile and fitting)
        return min(filter(None, limits), default=None)

    def adapted(self, folder: Path) -> "Entry":
        """The entry for this model with an adapter, named MODEL:FOLDER.

        A broken adapter is listed too, so that a request for it can name the fault.
        """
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
    return hash(tuple((name, status.st_size, status.st_mtime_ns) for name, status in files))


def with_adapters(entries: Iterable[Entry], config: Config) -> list[Entry]:
    """List each model, followed by an entry for each adapter in its settings."""
    listed = []
    for entry in entries:
        folders = dict.fromkeys(map(_absolute, config.settings(entry.names).adapter))
        listed += [entry, *map(entry.adapted, folders)]
    return listed


def _absolute(name: str) -> Path:
    """Make a path absolute without resolving links, so that a link can rename an adapter."""
    return Path(os.path.normpath(Path(name).expanduser().absolute()))
