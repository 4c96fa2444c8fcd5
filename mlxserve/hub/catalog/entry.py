"""A servable model as the catalog lists it: a checkpoint, or a checkpoint with a LoRA adapter."""

import contextlib
import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, cast

from mlxserve.hub.catalog.origin import Origin
from mlxserve.hub.catalog.pairing import DrafterFinder, PairedDrafter
from mlxserve.hub.checkpoint import contents
from mlxserve.hub.checkpoint.detect import text_only
from mlxserve.hub.checkpoint.footprint import CacheShape, fitting_context, footprint
from mlxserve.hub.checkpoint.inspect import Verdict, check_weights, inspect_checkpoint, needs_trust
from mlxserve.protocol.capabilities import WITH_ADAPTER, TaskName, UnsupportedInputs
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
        """Whether it lies in the checkpoint, so that no limit, trust or drafter would lift it."""
        return self.kind in ("unsupported", "broken")


@dataclass(frozen=True)
class Entry:
    """A model's names, its folder, and what its files say about it."""

    id: str
    # Links to the folder are resolved. Its files are not, since in a Hub cache they link to blobs.
    path: Path
    aliases: list[str] = field(default_factory=list)
    created: int = 0
    context_length: int | None = None
    # Stands for the state of its files when they were judged, to notice that they have changed.
    stamp: int = 0
    # What its id was found through. Without one, the id means `path` for good.
    origin: Origin | None = None
    task: TaskName = "chat"
    family: str = ""
    precision: str | None = None
    stored_bytes: int = 0
    cache_shape: CacheShape = field(default_factory=CacheShape)
    unsupported_inputs: UnsupportedInputs = field(default_factory=text_only)
    # The next three are the verdict's. `problem` puts them together.
    unsupported: str | None = None
    fault: str | None = None
    remote_code_file: Path | None = None
    # Set by `configured`, since it depends on the settings.
    drafter: PairedDrafter | None = None
    # A LoRA adapter's folder, applied to the weights at `path`.
    adapter: Path | None = None
    # For an adapter, the names of the model that it adapts.
    base_names: list[str] = field(default_factory=list)

    @classmethod
    def at(cls, name: str, folder: Path, task: TaskName | None = None) -> "Entry":
        """The entry for a folder. A broken checkpoint is listed too, so a request can say why."""
        return _judged(name, folder.resolve(), task, int(folder.stat().st_mtime), _states(folder))

    @classmethod
    def of(cls, name: str, verdict: Verdict) -> "Entry":
        return cls(
            name,
            verdict.folder,
            context_length=verdict.context_length,
            task=verdict.task,
            family=verdict.family,
            precision=verdict.precision,
            stored_bytes=verdict.stored_bytes,
            cache_shape=verdict.cache_shape,
            unsupported_inputs=verdict.unsupported_inputs,
            unsupported=verdict.unsupported,
            fault=verdict.fault.message if verdict.fault else None,
            remote_code_file=verdict.remote_code_file,
        )

    @property
    def names(self) -> list[str]:
        return [self.id, *self.aliases]

    @property
    def key(self) -> tuple[Path, Path | None]:
        """The identity of a served model, whatever name it goes by."""
        return self.path, self.adapter

    @property
    def weight_bytes(self) -> int:
        """The size of its weights and its drafter's."""
        return self.stored_bytes + (self.drafter.added_bytes if self.drafter else 0)

    @property
    def memory_bytes(self) -> int:
        """The memory that loading it needs."""
        return footprint(self.weight_bytes)

    @property
    def lost_inputs(self) -> UnsupportedInputs:
        """The inputs that a chat model's config describes and it cannot take, each with why."""
        lost = self.unsupported_inputs.items() - text_only().items()
        return dict(sorted(lost)) if self.task == "chat" else {}

    def path_now(self) -> Path:
        """The folder that its id leads to now."""
        return (self.origin and self.origin.checkpoint()) or self.path

    def stamp_now(self) -> int:
        """The stamp that its files have now."""
        return _stamp(self.path, self.adapter)

    def latest(self, task: TaskName | None) -> "Entry":
        """This model under the same names, judged from what its id leads to now.

        It has no drafter until it is `configured`. One whose folder has gone is returned as it is.
        """
        try:
            judged = Entry.at(self.id, self.path_now(), task)
            stamp = _stamp(judged.path, self.adapter)
        except OSError:
            return self
        return replace(
            judged,
            aliases=self.aliases,
            stamp=stamp,
            origin=self.origin,
            unsupported_inputs=WITH_ADAPTER if self.adapter else judged.unsupported_inputs,
            adapter=self.adapter,
            base_names=self.base_names,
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
        return self.unsupported or self.fault

    def settings(self, config: Config) -> Settings:
        """This model's settings, in which `adapter` holds only this entry's own adapter."""
        own = (str(self.adapter),) if self.adapter else ()
        settings = config.settings(self.names, self.base_names)
        return settings if settings.adapter == own else replace(settings, adapter=own)

    def configured(self, config: Config, finder: DrafterFinder | None = None) -> "Entry":
        """This model, with the task and the drafter that its settings give it."""
        entry, settings = self, config.settings(self.names)
        if (task := stated_task(settings)) and task != self.task:
            # If its folder has just gone, a request will say so.
            with contextlib.suppress(OSError):
                entry = replace(
                    Entry.at(self.id, self.path, task), aliases=self.aliases, origin=self.origin
                )
        if entry.task != "chat" or entry.unsupported or entry.fault:
            return entry
        drafters = (finder or DrafterFinder()).find(entry.path, entry.stamp, settings)
        return entry.with_drafter(drafters, settings)

    def with_drafter(self, drafters: Iterable[PairedDrafter], settings: Settings) -> "Entry":
        """This model with the first of these drafters that was named or fits, as in the worker."""
        for drafter in drafters:
            paired = replace(self, drafter=drafter)
            if settings.draft_model or paired.memory_bytes <= settings.memory_bytes:
                return paired
        return replace(self, drafter=None) if self.drafter else self

    def problem(self, settings: Settings, memory_limit: int) -> Problem | None:
        """The first reason that it would not run with these settings, or None if there is none."""
        if self.unsupported:
            return Problem("unsupported", self.unsupported)
        if self.fault:
            return Problem("broken", self.fault)
        if self.remote_code_file and not settings.trust_remote_code:
            return Problem("untrusted", needs_trust(self.remote_code_file))
        if self.drafter and self.drafter.refusal:
            return Problem("wrong_drafter", self.drafter.refusal)
        if self.memory_bytes > memory_limit and not settings.hostfile:
            return Problem(
                "too_large",
                f"it needs about {format_size(self.memory_bytes)} of memory, and models may use "
                f"{format_size(memory_limit)} here (--memory-limit)",
            )
        return None

    def require_runnable(self) -> None:
        """Raise if no worker could serve it. A worker finds the other problems itself."""
        if self.unsupported:
            cause = f"cannot run: {self.unsupported}"
        elif self.task == "drafter":
            cause = (
                "is a drafter, which answers nothing alone: give it to its model as --draft-model"
            )
        else:
            return
        raise ServeError(f"{self.id} {cause}", Fault.UNSUPPORTED, "model")

    def usable_context(self, settings: Settings, memory: int) -> int | None:
        """Estimate the context length within `memory`, for a model that no worker has opened."""
        shapes = [self.cache_shape]
        if self.drafter:
            shapes.append(self.drafter.cache_shape)
        token_bytes = sum(shape.token_bytes(2, settings.kv_bits) for shape in shapes)
        fixed_bytes = sum(shape.fixed_bytes(2) for shape in shapes)
        fitting = fitting_context(memory, self.weight_bytes, token_bytes, fixed_bytes)
        limits = (self.context_length, settings.context_length, not settings.hostfile and fitting)
        return min(filter(None, limits), default=None)

    def adapted(self, folder: Path) -> "Entry":
        """The entry for this model with an adapter, named MODEL:FOLDER.

        A broken adapter is listed too, so that a request for it can name the fault.
        """
        stamp = 0
        with contextlib.suppress(OSError):
            stamp = hash((self.stamp, contents.stamp(folder)))
        return replace(
            self,
            id=f"{self.id}:{folder.name}",
            aliases=[f"{alias}:{folder.name}" for alias in self.aliases],
            stamp=stamp,
            unsupported_inputs=WITH_ADAPTER,
            adapter=folder,
            base_names=self.names,
        )


def stated_task(settings: Settings) -> TaskName | None:
    """The `task` setting, or None if the task is to be guessed."""
    return None if settings.task == "auto" else cast(TaskName, settings.task)


@functools.lru_cache(maxsize=4096)
def _judged(
    name: str, folder: Path, task: TaskName | None, created: int, files: _FileStates
) -> Entry:
    """Judge a folder once for each state of its files."""
    stamp = contents.stamp(folder)
    entry = Entry.of(name, inspect_checkpoint(folder, name, task))
    return replace(entry, created=created, stamp=stamp)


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
