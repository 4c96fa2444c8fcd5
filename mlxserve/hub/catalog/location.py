"""What one folder under a models folder holds: a model, something unservable, or more folders."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from mlxserve.hub.catalog.repository import PULLING, Repository
from mlxserve.hub.checkpoint.adapter import CONFIG_FILE as ADAPTER_CONFIG
from mlxserve.hub.checkpoint.inspect import is_checkpoint
from mlxserve.hub.checkpoint.weights import find_weights
from mlxserve.hub.names import HUB_PREFIX, MAIN, at_revision


@dataclass(frozen=True)
class Origin:
    """What a model's name refers to: a folder, perhaps a link, or a revision in a Hub cache.

    A pull or a changed link makes it lead to another checkpoint.
    """

    folder: Path
    revision: str | None = None

    def checkpoint(self) -> Path | None:
        """The resolved folder that it leads to now, or None if there is none."""
        with contextlib.suppress(OSError, RuntimeError):
            if self.revision is None:
                return self.folder.resolve(strict=True)
            snapshot = Repository(self.folder).snapshots().get(self.revision)
            if snapshot:
                return snapshot.resolve()
        return None


@dataclass(frozen=True)
class Location:
    """A folder that a scan found under a name. No link in its paths is resolved."""

    name: str
    # The models folder that it was found under.
    root: Path
    # In a Hub cache, this is the whole repository.
    folder: Path
    # None if it holds nothing that can be served, such as GGUF or a partial download.
    checkpoint: Path | None
    # Whether it holds GGUF files and no checkpoint.
    is_gguf: bool = False
    # In a Hub cache, the branch, tag or commit. The location of `main` stands for the repository.
    revision: str = MAIN
    # Whether it holds a LoRA adapter and no checkpoint.
    is_adapter: bool = False

    @property
    def in_hub(self) -> bool:
        return self.folder.name.startswith(HUB_PREFIX)

    @property
    def origin(self) -> Origin:
        return Origin(self.folder, self.revision if self.in_hub else None)

    @property
    def is_unfinished(self) -> bool:
        """Whether a download into it was begun and not finished, by us or by another program."""
        if not self.in_hub or self.revision != MAIN:
            return False
        if os.access(self.folder / PULLING, os.F_OK):
            return True
        weights = any(map(find_weights, self.folder.glob("snapshots/*")))
        return not self.checkpoint and (weights or any(self.folder.glob("blobs/*.incomplete")))

    @property
    def name_to_resume(self) -> str:
        """What to pull to finish its download."""
        # Not by `name`, which has a prefix if another folder holds a model of that name too.
        revision = Repository(self.folder).unfinished_revision()
        return at_revision(_repository_name(self.folder), revision)


@dataclass(frozen=True)
class Contents:
    """The result of looking into one folder."""

    locations: list[Location]
    # To be searched next.
    subfolders: list[Path] = field(default_factory=list)
    # Paths inside the folder whose change would change the result.
    watched: list[Path] = field(default_factory=list)


def look_into(root: Path, folder: Path) -> Contents:
    """Say what a folder holds. Models are sought down to two levels below `root`."""
    parents = folder.relative_to(root).parts
    children = sorted(child for child in folder.iterdir() if not child.name.startswith("."))
    if folder.name.startswith(HUB_PREFIX):
        return _look_into_repository(root, folder)
    name = "/".join(parents) or folder.resolve().name
    if is_checkpoint(children):
        return Contents([Location(name, root, folder, folder)])
    locations, subfolders = [], []
    if any(child.suffix == ".gguf" for child in children):
        locations.append(Location(name, root, folder, None, is_gguf=True))
    if folder / ADAPTER_CONFIG in children:
        locations.append(Location(name, root, folder, None, is_adapter=True))
    if len(parents) < 2:
        # Real folders first, so that a link to a model becomes its alias and not its id.
        subfolders = sorted(filter(Path.is_dir, children), key=Path.is_symlink)
    return Contents(locations, subfolders)


def _repository_name(folder: Path) -> str:
    return folder.name.removeprefix(HUB_PREFIX).replace("--", "/")


def _look_into_repository(root: Path, folder: Path) -> Contents:
    name = _repository_name(folder)
    snapshots = Repository(folder).snapshots()
    locations = [
        Location(at_revision(name, revision), root, folder, snapshot, revision=revision)
        for revision, snapshot in snapshots.items()
    ]
    if not locations:
        is_gguf = any(folder.glob("snapshots/**/*.gguf"))
        locations.append(Location(name, root, folder, None, is_gguf))
    watched = [*folder.glob("*"), *folder.glob("refs/**/*"), *folder.glob("snapshots/*")]
    return Contents(locations, watched=watched)
