"""Walks the models folders, and on a later walk reads again only what has changed."""

import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.location import Location, look_into

# A file that is rewritten in place leaves its folder's time alone. This bounds how long that hides.
_MAX_AGE_SECONDS = 60
# Some file systems keep times so coarsely that two changes this close together look like one.
_CLOCK_GRAIN_SECONDS = 2

# A folder's device and inode, since links and a file system that ignores case give it many paths.
Identity = tuple[int, int]


class Found(NamedTuple):
    """A location, and its model if it holds one that can be served."""

    location: Location
    identity: Identity | None = None
    entry: Entry | None = None


@dataclass(frozen=True)
class _Visit:
    """What was found in one folder, and how to tell that it still holds."""

    found: list[Found]
    subfolders: list[Path]
    watched: dict[Path, "_PathState | None"]
    expires: float

    def is_current(self) -> bool:
        unchanged = (_state(path) == state for path, state in self.watched.items())
        return time.monotonic() < self.expires and all(unchanged)

    def holds(self, checkpoint: Path) -> bool:
        return any(found.entry and found.entry.path == checkpoint for found in self.found)


class Scanner:
    """Finds the locations under models folders. An unchanged model folder costs one `stat`.

    Walks may run on several threads at once, since each replaces the record of visits whole.
    """

    def __init__(self) -> None:
        self._visits: dict[tuple[Path, Path], _Visit] = {}

    def forget(self, checkpoint: Path | None = None) -> None:
        """Have the next walk look at this checkpoint's files, or else at everything."""
        if checkpoint is None:
            self._visits = {}
            return
        visits = self._visits.items()
        self._visits = {key: visit for key, visit in visits if not visit.holds(checkpoint)}

    def walk(self, roots: Iterable[Path]) -> tuple[list[Found], dict[Path, OSError]]:
        """Every location, with its model if it has one, and the folders that cannot be read."""
        earlier, visits = self._visits, {}
        unreadable: dict[Path, OSError] = {}
        found: list[Found] = []
        # Depth first, and in order.
        pending = [(root, root) for root in roots][::-1]
        while pending:
            root, folder = pending.pop()
            visit = earlier.get((root, folder))
            try:
                if visit is None or not visit.is_current():
                    visit = _visit(root, folder)
            except OSError as error:
                unreadable[folder] = error
                continue
            visits[root, folder] = visit
            found += visit.found
            pending += [(root, subfolder) for subfolder in reversed(visit.subfolders)]
        # If `forget` was called during the walk, these visits may be out of date.
        if self._visits is earlier:
            self._visits = visits
        return found, unreadable


def _visit(root: Path, folder: Path) -> _Visit:
    settled = time.time() - _CLOCK_GRAIN_SECONDS
    contents = look_into(root, folder)
    found: list[Found] = []
    paths = [folder, *contents.watched]
    for location in contents.locations:
        if location.checkpoint is None:
            found.append(Found(location))
            continue
        # It may be removed during the scan.
        with contextlib.suppress(OSError):
            status = location.checkpoint.stat()
            entry = replace(Entry.at(location.name, location.checkpoint), origin=location.origin)
            found.append(Found(location, (status.st_dev, status.st_ino), entry))
            if entry.checkpoint.fault:
                # It may be a copy that is under way, whose files grow in place.
                paths += [*location.checkpoint.glob("*"), *location.checkpoint.glob("[!.]*/*")]
    watched = {path: _state(path) for path in paths}
    is_changing = any(state and state.modified_ns / 1e9 > settled for state in watched.values())
    lifetime = 0 if is_changing else _MAX_AGE_SECONDS
    return _Visit(found, contents.subfolders, watched, time.monotonic() + lifetime)


class _PathState(NamedTuple):
    inode: int
    modified_ns: int
    changed_ns: int


def _state(path: Path) -> _PathState | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return _PathState(status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
