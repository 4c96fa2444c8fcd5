"""A servable model as the catalog lists it: a checkpoint, or an adapter or a preset of one."""

import contextlib
import functools
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, cast

from mlxserve.hub.catalog.location import Origin
from mlxserve.hub.catalog.pairing import DrafterFinder, PairedDrafter, choose_drafter
from mlxserve.hub.checkpoint import contents
from mlxserve.hub.checkpoint.adapter import Adapter, inspect_adapter
from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.detect import text_only
from mlxserve.hub.checkpoint.inspect import inspect_checkpoint
from mlxserve.hub.checkpoint.memory import MemoryEstimate, estimate_memory, usable_context
from mlxserve.hub.checkpoint.templates import REASONING_VARIABLES
from mlxserve.protocol.capabilities import TaskName, UnsupportedInputs, modalities
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.settings.changes import needs_reload
from mlxserve.settings.declared import Settings
from mlxserve.settings.presets import Preset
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
    """A checkpoint under its names, with the drafter, adapter and preset that it is served with."""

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
    # The adapters in the models folders whose configs name it as their base.
    found_adapters: tuple[Path, ...] = ()
    adapter: Adapter | None = None
    preset: Preset | None = None
    # For an adapter or a preset, the model that it is made from.
    parent: "Entry | None" = None
    # Whether its parent's worker answers for it. An adapter that replaces weights needs its own.
    shares_worker: bool = False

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
    def base(self) -> "Entry":
        """The model under any adapter and preset."""
        return self.parent.base if self.parent else self

    @property
    def base_names(self) -> list[str]:
        """For an adapter or a preset, the names of the model that it is made from."""
        return self.parent.names if self.parent else []

    @property
    def served_by(self) -> "Entry":
        """The entry whose worker answers this one's requests."""
        return self.parent.served_by if self.parent and self.shares_worker else self

    @property
    def key(self) -> tuple[Path, Path | None]:
        """The identity of its worker, whatever name a request uses."""
        adapter = self.served_by.adapter
        return self.path, adapter.folder if adapter else None

    @property
    def row_adapter(self) -> Adapter | None:
        """The adapter that each request has to name, since its worker was opened without it."""
        return None if self.served_by.adapter else self.adapter

    @property
    def folders(self) -> list[Path]:
        """The folders that its answers come from: its checkpoint's, and any adapter's."""
        return [self.path, self.adapter.folder] if self.adapter else [self.path]

    @property
    def unsupported_inputs(self) -> UnsupportedInputs:
        return self.checkpoint.unsupported_inputs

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
        """The stamp that its worker's files have now."""
        return _stamp(*self.key)

    def latest(self, task: TaskName | None) -> "Entry":
        """This model under the same names, from the files that its id leads to now.

        It has no drafter until it is `configured`. One whose folder has gone is returned as it is.
        """
        try:
            found = Entry.at(self.id, self.path_now(), task)
            stamp = _stamp(found.path, self.key[1])
        except OSError:
            return self
        return replace(
            self,
            checkpoint=found.checkpoint,
            created=found.created,
            stamp=stamp,
            drafter=None,
            adapter=inspect_adapter(self.adapter.folder) if self.adapter else None,
        )

    def why_unloadable(self) -> str | None:
        """What in its files or its adapter's would stop it from loading, if anything."""
        return self.checkpoint.why_unloadable or self._why_unusable_adapter()

    def _why_unusable_adapter(self) -> str | None:
        return self.adapter.why_unusable(self.checkpoint) if self.adapter else None

    def settings(self, config: Config) -> Settings:
        """This model's settings, in which `adapter` holds only this entry's own adapter."""
        if self.preset and self.parent:
            values = config.preset_values(self.preset) | {"pin": False, "preload": False}
            settings = _overlaid(self.parent.settings(config), values)
        else:
            settings = config.settings(self.names, self.base_names)
        if not self.parent and not settings.pin and self._has_pinned_adapter(settings, config):
            settings = replace(settings, pin=True)
        own_adapter = (str(self.adapter.folder),) if self.adapter else ()
        if settings.adapter == own_adapter:
            return settings
        return replace(settings, adapter=own_adapter)

    def _has_pinned_adapter(self, settings: Settings, config: Config) -> bool:
        """Whether an adapter's section has `pin`, which has to hold for the worker it shares."""
        folders = [*map(Path, settings.adapter), *self.found_adapters]
        pinned = [folder for folder in folders if config.settings(self._adapter_names(folder)).pin]
        return any(inspect_adapter(folder.expanduser()).shares_weights for folder in pinned)

    def _adapter_names(self, folder: Path) -> list[str]:
        return [f"{name}:{folder.name}" for name in self.names]

    def configured(self, config: Config, finder: DrafterFinder | None = None) -> "Entry":
        """This model, with the task and the drafter that its settings give it."""
        entry = self
        settings = config.settings(self.names)
        task = stated_task(settings)
        if task and task != self.task:
            # If its folder has just gone, a request will say so.
            with contextlib.suppress(OSError):
                found = Entry.at(self.id, self.path, task)
                entry = replace(self, checkpoint=found.checkpoint, stamp=found.stamp)
        if entry.task != "chat" or entry.checkpoint.why_unloadable:
            return entry
        alone = estimate_memory(entry.checkpoint, settings)
        candidates = (finder or DrafterFinder()).find(entry.checkpoint, settings, alone.float32)
        drafter = choose_drafter(candidates, alone, settings)
        return entry if drafter is entry.drafter else replace(entry, drafter=drafter)

    def memory(self, settings: Settings) -> MemoryEstimate:
        """The memory that it takes with its drafter and its adapter."""
        memory = estimate_memory(self.checkpoint, settings)
        if self.adapter:
            memory = memory.plus(self.adapter.weight_bytes)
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
        fault = self.checkpoint.fault or self._why_unusable_adapter()
        if fault:
            return Problem("broken", fault)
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
            "preset": self.preset is not None,
            "adapter": self.adapter.folder.name if self.adapter else None,
            "parent": self.parent.id if self.parent else None,
            "served_by": self.served_by.id,
        }

    def require_runnable(self) -> None:
        """Raise if no worker could serve it. A worker finds the other problems itself."""
        if self.row_adapter:
            self.row_adapter.require_usable(self.checkpoint)
        if self.checkpoint.unsupported:
            cause = f"cannot run: {self.checkpoint.unsupported}"
        elif self.task == "drafter":
            cause = (
                "is a drafter, which answers nothing alone: give it to its model as --draft-model"
            )
        else:
            return
        raise ServeError(f"{self.id} {cause}", Fault.UNSUPPORTED, "model")

    def adapted(self, adapter: Adapter, config: Config) -> "Entry":
        """The entry for this model with an adapter, named MODEL:FOLDER.

        A broken adapter is listed too, so that a request for it can name the fault.
        """
        names = self._adapter_names(adapter.folder)
        # Its section may ask for what a worker reads only once, such as another chat template.
        own_settings = config.settings(names, self.names)
        differs = needs_reload(config.settings(self.names), own_settings, self.task)
        return self._variant(names, adapter, adapter.shares_weights and not differs)

    def with_preset(self, preset: Preset, adapter: Adapter | None) -> "Entry":
        """The entry for a preset of this model. Its `adapter` takes the place of any other."""
        if adapter:
            variant = self.base._variant([preset.name], adapter, adapter.shares_weights)
        else:
            variant = self._variant([preset.name], self.adapter, shares_worker=True)
        return replace(variant, preset=preset)

    def _variant(self, names: list[str], adapter: Adapter | None, shares_worker: bool) -> "Entry":
        stamp = self.stamp
        if adapter and not shares_worker:
            stamp = hash((stamp, adapter.stamp))
        return replace(
            self,
            id=names[0],
            aliases=names[1:],
            stamp=stamp,
            adapter=adapter,
            parent=self,
            shares_worker=shares_worker,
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


def _overlaid(settings: Settings, values: dict[str, Any]) -> Settings:
    """A model's settings with a preset's values over them."""
    own_variables = values.get("chat_template_kwargs", {})
    variables = settings.chat_template_kwargs or {}
    # Reasoning can be set in three ways. Whichever the preset uses must beat the model's others.
    if {"thinking", "reasoning_effort"} & values.keys() or REASONING_VARIABLES & set(own_variables):
        variables = {key: variables[key] for key in variables.keys() - REASONING_VARIABLES}
        keeps_effort = values.get("thinking") and settings.reasoning_effort != "none"
        effort = settings.reasoning_effort if keeps_effort else None
        values = {"thinking": None, "reasoning_effort": effort} | values
    values = values | {"chat_template_kwargs": (variables | own_variables) or None}
    return replace(settings, **values)
