"""A servable model as the catalog lists it: a checkpoint, or a checkpoint with a LoRA adapter."""

import contextlib
import functools
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, cast

from mlxserve.hub.catalog.location import Origin
from mlxserve.hub.catalog.pairing import DrafterFinder, PairedDrafter, choose_drafter
from mlxserve.hub.checkpoint import contents
from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.detect import text_only
from mlxserve.hub.checkpoint.inspect import check_weights, inspect_checkpoint
from mlxserve.hub.checkpoint.memory import MemoryEstimate, estimate_memory, usable_context
from mlxserve.protocol.capabilities import WITH_ADAPTER, TaskName, UnsupportedInputs, modalities
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.settings.declared import Settings
from mlxserve.settings.sources import Config
from mlxserve.settings.units import format_size

# Each file's name, size, time of modification and time of change.
_FileStates = tuple[tuple[str, int, int, int], ...]


@dataclass(frozen=True)
class Problem:
    """Why a model would not run."""

    kind: Literal["unsupported", "broken", "untrusted", "wrong_drafter", "too_large"]
    message: str

    @property
    def is_fatal(self) -> bool:
        """Whether the checkpoint itself is the cause, so that no setting would help."""
        return self.kind in ("unsupported", "broken")


@dataclass(frozen=True)
class Entry:
    """A checkpoint under its names, with the drafter and the adapter that it is served with."""

    id: str
    checkpoint: Checkpoint
    aliases: list[str] = field(default_factory=list)
    created: int = 0
    # The `contents.stamp` of its files when they were inspected, to notice that they have changed.
    stamp: int = 0
    # The link or revision that its id was found through. Without one, the id always means `path`.
    origin: Origin | None = None
    # Set by `configured`, since it depends on the settings.
    drafter: PairedDrafter | None = None
    # A LoRA adapter's folder, and the size of its weights.
    adapter: Path | None = None
    adapter_bytes: int = 0
    # For an adapter, the names of the model that it adapts.
    base_names: list[str] = field(default_factory=list)

    @classmethod
    def at(cls, name: str, folder: Path, task: TaskName | None = None) -> "Entry":
        """The entry for a folder. A broken checkpoint is listed too, so a request can say why."""
        created = int(folder.stat().st_mtime)
        return _inspected(name, folder.resolve(), task, created, _states(folder))

    @property
    def path(self) -> Path:
        """Its resolved folder. The files in it may still be links, as in a Hub cache."""
        return self.checkpoint.folder

    @property
    def task(self) -> TaskName:
        return self.checkpoint.task

    @property
    def names(self) -> list[str]:
        return [self.id, *self.aliases]

    @property
    def key(self) -> tuple[Path, Path | None]:
        """The identity of a served model, whatever name it goes by."""
        return self.path, self.adapter

    @property
    def unsupported_inputs(self) -> UnsupportedInputs:
        return WITH_ADAPTER if self.adapter else self.checkpoint.unsupported_inputs

    @property
    def lost_inputs(self) -> UnsupportedInputs:
        """The inputs that a chat model's config describes and it cannot take, each with why."""
        if self.task != "chat":
            return {}
        return dict(sorted(self.unsupported_inputs.items() - text_only().items()))

    def path_now(self) -> Path:
        """The folder that its id leads to now."""
        if self.origin is None:
            return self.path
        return self.origin.checkpoint() or self.path

    def stamp_now(self) -> int:
        """The stamp that its files have now."""
        return _stamp(self.path, self.adapter)

    def latest(self, task: TaskName | None) -> "Entry":
        """This model under the same names, from the files that its id leads to now.

        It has no drafter until it is `configured`. One whose folder has gone is returned as it is.
        """
        try:
            found = Entry.at(self.id, self.path_now(), task)
            stamp = _stamp(found.path, self.adapter)
        except OSError:
            return self
        return replace(
            self, checkpoint=found.checkpoint, created=found.created, stamp=stamp, drafter=None
        )

    def why_unloadable(self) -> str | None:
        """What in its files or its adapter's weights would stop it from loading, if anything."""
        if self.adapter:
            try:
                check_weights(self.adapter / contents.ADAPTER_FILE)
            except ServeError as error:
                return error.message
            except OSError as error:
                return f"its adapter cannot be read ({error.strerror})"
        return self.checkpoint.why_unloadable

    def settings(self, config: Config) -> Settings:
        """This model's settings, in which `adapter` holds only this entry's own adapter."""
        own_adapter = (str(self.adapter),) if self.adapter else ()
        settings = config.settings(self.names, self.base_names)
        if settings.adapter == own_adapter:
            return settings
        return replace(settings, adapter=own_adapter)

    def configured(self, config: Config, finder: DrafterFinder | None = None) -> "Entry":
        """This model, with the task and the drafter that its settings give it."""
        entry = self
        settings = config.settings(self.names)
        task = stated_task(settings)
        if task and task != self.task:
            # If its folder has just gone, a request will say so.
            with contextlib.suppress(OSError):
                found = Entry.at(self.id, self.path, task)
                entry = replace(found, aliases=self.aliases, origin=self.origin)
        if entry.task != "chat" or entry.checkpoint.why_unloadable:
            return entry
        alone = estimate_memory(entry.checkpoint, settings)
        candidates = (finder or DrafterFinder()).find(entry.checkpoint, settings, alone.float32)
        drafter = choose_drafter(candidates, alone, settings)
        return entry if drafter is entry.drafter else replace(entry, drafter=drafter)

    def memory(self, settings: Settings) -> MemoryEstimate:
        """The memory that it takes with its drafter and its adapter."""
        memory = estimate_memory(self.checkpoint, settings).plus(self.adapter_bytes)
        return self.drafter.added_to(memory) if self.drafter else memory

    def usable_context(self, settings: Settings, memory_limit: int) -> int | None:
        """The context length that a worker would give it, or None if it reads no text."""
        if self.task not in ("chat", "embedding", "rerank") or self.checkpoint.why_unloadable:
            return self.checkpoint.context_length
        if settings.hostfile:
            # Only a worker knows how much of a sharded model is on this machine.
            return usable_context(self.checkpoint, settings)
        fitting = self.memory(settings).fitting_context(memory_limit)
        return usable_context(self.checkpoint, settings, fitting)

    def problem(self, settings: Settings, memory_limit: int) -> Problem | None:
        """The first reason that it would not run with these settings, or None if there is none."""
        if self.checkpoint.unsupported:
            return Problem("unsupported", self.checkpoint.unsupported)
        if self.checkpoint.fault:
            return Problem("broken", self.checkpoint.fault)
        untrusted = self.checkpoint.why_untrusted(settings.trust_remote_code)
        if untrusted:
            return Problem("untrusted", untrusted)
        if self.drafter and self.drafter.refusal:
            return Problem("wrong_drafter", self.drafter.refusal)
        needed = self.memory(settings).load_bytes
        if needed > memory_limit and not settings.hostfile:
            return Problem(
                "too_large",
                f"it needs about {format_size(needed)} of memory, and models may use "
                f"{format_size(memory_limit)} here (--memory-limit)",
            )
        return None

    def facts(self, settings: Settings, memory_limit: int) -> dict[str, Any]:
        """Its description in JSON, which `list`, `show` and the routes each add their own to."""
        problem = self.problem(settings, memory_limit)
        drafter = None
        if self.drafter:
            drafter = {"name": self.drafter.name, "acceptance": None, "looks_broken": False}
        return {
            "id": self.id,
            "aliases": self.aliases,
            "created": self.created,
            "task": self.task,
            "family": self.checkpoint.family or None,
            "precision": self.checkpoint.precision,
            "input_modalities": modalities(self.task, self.unsupported_inputs),
            "context_length": self.checkpoint.context_length,
            "size_bytes": self.checkpoint.stored_bytes,
            "memory_bytes": self.memory(settings).load_bytes,
            "drafter": drafter,
            "problem": asdict(problem) if problem else None,
        }

    def require_runnable(self) -> None:
        """Raise if no worker could serve it. A worker finds the other problems itself."""
        if self.checkpoint.unsupported:
            cause = f"cannot run: {self.checkpoint.unsupported}"
        elif self.task == "drafter":
            cause = (
                "is a drafter, which answers nothing alone: give it to its model as --draft-model"
            )
        else:
            return
        raise ServeError(f"{self.id} {cause}", Fault.UNSUPPORTED, "model")

    def adapted(self, folder: Path) -> "Entry":
        """The entry for this model with an adapter, named MODEL:FOLDER.

        A broken adapter is listed too, so that a request for it can name the fault.
        """
        stamp = adapter_bytes = 0
        with contextlib.suppress(OSError):
            stamp = hash((self.stamp, contents.stamp(folder)))
            adapter_bytes = (folder / contents.ADAPTER_FILE).stat().st_size
        return replace(
            self,
            id=f"{self.id}:{folder.name}",
            aliases=[f"{alias}:{folder.name}" for alias in self.aliases],
            stamp=stamp,
            adapter=folder,
            adapter_bytes=adapter_bytes,
            base_names=self.names,
        )


def stated_task(settings: Settings) -> TaskName | None:
    """The `task` setting, or None if the task is to be guessed."""
    return None if settings.task == "auto" else cast(TaskName, settings.task)


@functools.lru_cache(maxsize=4096)
def _inspected(
    name: str, folder: Path, task: TaskName | None, created: int, files: _FileStates
) -> Entry:
    """Inspect a folder once for each state of its files, which is only part of the cache's key."""
    stamp = contents.stamp(folder)
    return Entry(name, inspect_checkpoint(folder, name, task), created=created, stamp=stamp)


def _states(folder: Path) -> _FileStates:
    """The state of a folder's files, and of those one level down, such as a codec or voices."""
    with os.scandir(folder) as children:
        listed = list(children)
    files = [(child.name, child.stat()) for child in listed if child.is_file()]
    for child in listed:
        if child.is_dir() and not child.name.startswith("."):
            nested = filter(Path.is_file, Path(child).glob("*"))
            files += [(f"{child.name}/{file.name}", file.stat()) for file in nested]
    return tuple(
        sorted((name, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for name, file in files)
    )


def _stamp(folder: Path, adapter: Path | None) -> int:
    stamp = contents.stamp(folder)
    return hash((stamp, contents.stamp(adapter))) if adapter else stamp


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
