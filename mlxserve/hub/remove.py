"""Deletes models from the disk, and never anything outside a models folder."""

import logging
import os
import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from mlxserve.hub.catalog.catalog import Catalog
from mlxserve.hub.catalog.location import Location
from mlxserve.hub.catalog.repository import Repository
from mlxserve.hub.lock import locked
from mlxserve.hub.names import MAIN, ambiguous
from mlxserve.protocol.errors import ServeError


def plan_removal(catalog: Catalog, names: Iterable[str]) -> list[Location]:
    """Find what these names would delete. Raises if any is unknown or unsafe to delete."""
    locations = list(dict.fromkeys(_find(catalog, name) for name in names))
    for location in locations:
        _require_removable(location, catalog)
    return locations


def remove(location: Location) -> None:
    """Delete a location that `plan_removal` returned. Of a link, only the link is deleted."""
    try:
        _remove(location)
    except OSError as error:
        raise ServeError(f"cannot delete {error.filename}: {error.strerror}") from None


def _find(catalog: Catalog, name: str) -> Location:
    """The one location with this name. A short name is not enough to delete by."""
    locations = catalog.locations_named(name)
    # If a complete model and an unfinished download share a name, the download goes first.
    unfinished = [found for found in locations if not found.checkpoint and found.is_unfinished]
    names = [location.name for location in locations]
    if len(set(names)) > 1:
        raise ServeError(ambiguous(name, names))
    if locations:
        return (unfinished or locations)[0]
    if name.startswith((".", "/", "~")):
        raise ServeError(f"{name} is a path: `rm` takes only the names that `mlxserve list` shows")
    raise catalog.not_found(name)


def _require_removable(location: Location, catalog: Catalog) -> None:
    """Refuse a models folder itself, a folder outside one, or one that holds another model."""
    folder, root = location.folder, location.root
    if folder == root:
        cause = f"{folder} is the models folder itself"
    elif not any(root.samefile(parent) for parent in _with_parents(folder.parent)):
        cause = f"a link leads out of {root}, to {folder.resolve()}"
    elif not folder.is_symlink() and (nested := _nested_model(location, catalog)):
        cause = f"{folder} also holds {nested}"
    else:
        return
    raise ServeError(f"{location.name} was not removed: {cause}. Delete it yourself if you mean to")


def _with_parents(folder: Path) -> list[Path]:
    return [folder.resolve(), *folder.resolve().parents]


def _nested_model(location: Location, catalog: Catalog) -> str | None:
    """The name of another model that would be deleted with this one, if there is any."""
    others = (other for other in catalog.locations if other != location)
    inside = (
        other for other in others if location.folder.resolve() in _with_parents(other.folder.parent)
    )
    return next((other.name for other in inside), None)


def disk_usage(location: Location) -> int:
    """The bytes that a location's own files take.

    Links are not counted, except for blobs, which may link into a store that a Hub cache's
    repositories share.
    """
    if location.revision != MAIN and location.checkpoint:
        return _own_bytes(location.checkpoint, Repository(location.folder), location.revision)
    paths = (Path(top, name) for top, _, names in os.walk(location.folder) for name in names)
    shared = location.folder / "blobs" if location.in_hub else None
    owned = (path for path in paths if path.parent == shared or not path.is_symlink())
    return sum(path.stat().st_size for path in owned if path.exists())


def _own_bytes(snapshot: Path, repository: Repository, revision: str) -> int:
    """The bytes of one revision's files that no other snapshot or revision uses."""
    if _is_shared(repository, revision):
        return 0
    files = filter(Path.is_file, snapshot.parent.glob("*/**/*"))
    own, shared = set[Path](), set[Path]()
    for file in files:
        (own if file.is_relative_to(snapshot) else shared).add(file.resolve())
    return sum(file.stat().st_size for file in own - shared)


def _is_shared(repository: Repository, revision: str) -> bool:
    """Whether another revision names the same commit."""
    commits = repository.commits()
    return commits.pop(revision, None) in commits.values()


def _remove(location: Location) -> None:
    """Delete a location, and its publisher's folder if that is left empty."""
    if location.revision != MAIN:
        _remove_revision(location)
    elif location.folder.is_symlink():
        location.folder.unlink()
    elif location.in_hub:
        _remove_repository(location)
    else:
        shutil.rmtree(location.folder)
    publisher = location.folder.parent
    if publisher != location.root and not publisher.is_symlink() and not any(publisher.iterdir()):
        publisher.rmdir()


def _locked(location: Location) -> AbstractContextManager[None]:
    """Hold a repository's lock for a removal, unless it is being pulled."""

    def refuse() -> NoReturn:
        raise ServeError(f"{location.name} is being pulled: stop that first")

    # The library logs a failure with a traceback and carries on. We raise it instead.
    logging.getLogger("huggingface_hub").setLevel(logging.CRITICAL)
    return locked(location.folder, refuse)


def _remove_revision(location: Location) -> None:
    """Delete one branch or tag of a repository, and the files that only it uses."""
    from huggingface_hub import scan_cache_dir

    repository = Repository(location.folder)
    if not repository.reference(location.revision).exists() or not location.checkpoint:
        # The same command has already removed the whole repository.
        return
    with _locked(location):
        if not _is_shared(repository, location.revision):
            cache = scan_cache_dir(location.folder.parent)
            # A fork has the same commits, and must keep them.
            ours = frozenset(
                repo for repo in cache.repos if repo.repo_path.samefile(location.folder)
            )
            replace(cache, repos=ours).delete_revisions(location.checkpoint.name).execute()
            if location.checkpoint.exists():
                shutil.rmtree(location.checkpoint)
        repository.reference(location.revision).unlink(missing_ok=True)


def _remove_repository(location: Location) -> None:
    """Delete every revision of a repository in a Hub cache."""
    from huggingface_hub import DeleteCacheStrategy

    if not location.folder.exists():
        # The same command has already removed its only revision.
        return
    with _locked(location):
        # The library also frees the shared blobs that no other repository uses.
        DeleteCacheStrategy(
            expected_freed_size=0,
            repos=frozenset([location.folder]),
            blobs=frozenset(),
            refs=frozenset(),
            snapshots=frozenset(),
            cache_dir=location.folder.parent,
        ).execute()
        if location.folder.exists():
            shutil.rmtree(location.folder)
