"""Deletes models and unfinished downloads, and never anything outside a models folder."""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from mlxserve.hub.catalog.catalog import Catalog
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.location import Location
from mlxserve.hub.catalog.repository import PULLING, Repository
from mlxserve.hub.names import MAIN, ambiguous, hub_id, spellings
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.settings.declared import Settings, flag_name
from mlxserve.settings.sources import Config
from mlxserve.system.disk_cache import DiskCacheFolder
from mlxserve.system.files import locked

# The settings that name a model which another needs.
_HELPER_SETTINGS = ("draft_model", "video_transcriber")


@dataclass(frozen=True)
class Removal:
    """What one name deletes: a location, or only the unfinished download in it."""

    name: str
    location: Location
    is_download: bool = False
    # The names of the repository's other revisions, which go with it.
    revisions: tuple[str, ...] = ()

    @property
    def is_link(self) -> bool:
        """Whether only a link is deleted, and not the files that it leads to."""
        return not self.keeps_folder and self.location.folder.is_symlink()

    @property
    def keeps_folder(self) -> bool:
        """Whether the folder stays, because it holds more than is deleted."""
        if self.is_download:
            return bool(self.location.checkpoint) or self.location.is_gguf
        return self.location.revision != MAIN

    def stops_serving(self, checkpoint: Path) -> bool:
        """Whether this resolved path is that of a model that is deleted, if only as a link."""
        if self.is_link and not self.is_download:
            return checkpoint.is_relative_to(self.location.folder.resolve())
        return self.takes_away(checkpoint)

    def takes_away(self, path: Path) -> bool:
        """Whether this path no longer leads to a checkpoint afterwards."""
        location = self.location
        if self.is_download:
            return False
        if self.is_link:
            link = _unfollowed(location.folder)
            return any(_unfollowed(step) == link for step in [path, *path.parents])
        if self.keeps_folder and location.checkpoint:
            is_shared = _is_shared(Repository(location.folder), location.revision)
            return not is_shared and path.resolve() == location.checkpoint.resolve()
        return path.resolve().is_relative_to(location.folder.resolve())


def plan_removal(catalog: Catalog, name: str, unfinished: bool | None = None) -> Removal:
    """Find what this name would delete. Raises if it is unknown, ambiguous or unsafe to delete.

    `unfinished` says whether a download is meant or a model, for a name that could be either.
    """
    downloads = _downloads_named(catalog, name)
    if unfinished and not downloads:
        raise ServeError(f"{name} has no unfinished download", Fault.NOT_FOUND, "model")
    locations = catalog.locations_named(name)
    stored = [found for found in locations if found.checkpoint or found not in downloads]
    means_download = unfinished
    if unfinished is None:
        means_download = bool(downloads) and not stored
    if means_download:
        removal = Removal(downloads[0].name_to_resume, downloads[0], is_download=True)
    else:
        location = _only_one(catalog, name, stored)
        elsewhere = [found for found in downloads if found.folder != location.folder]
        if elsewhere and unfinished is None:
            raise ServeError(
                f"{name} is both a model, in {location.folder}, and an unfinished download, in "
                f"{elsewhere[0].folder}: say which, with --finished or --unfinished "
                "(`unfinished` in a request)"
            )
        removal = Removal(location.name, location, revisions=_other_revisions(location, catalog))
    _require_removable(removal.location, catalog)
    return removal


def require_own_files(entry: Entry) -> None:
    """Refuse to delete an adapter or a preset as a model, since the weights are its base's."""
    if entry.preset:
        raise ServeError(f"{entry.id} is a preset, which has no files: delete it as a preset")
    if entry.adapter:
        raise ServeError(
            f"{entry.id} is an adapter: take it out of the settings, or its folder out of the "
            "models folder"
        )


def preset_notes(removal: Removal, catalog: Catalog) -> list[str]:
    """Say which presets would be left without their model."""
    presets = [entry for entry in catalog.entries if entry.preset]
    names = [entry.id for entry in presets if removal.stops_serving(entry.path)]
    if not names:
        return []
    return [f"These presets stop working until {removal.name} is back: {', '.join(names)}"]


def require_unneeded(removal: Removal, catalog: Catalog, config: Config) -> None:
    """Refuse to delete a model that the settings name as a drafter or as the transcriber."""
    for setting, name in _helpers(config):
        if _is_lost(name, removal, catalog):
            raise ServeError(
                f"{removal.name} was not removed: it is in use, as {setting}. Take that out first"
            )


def remove(removal: Removal, settings: Settings) -> None:
    """Delete what `plan_removal` found, and that model's prompts in the disk cache."""
    disk_cache = DiskCacheFolder(settings)
    prompts = disk_cache.subfolders_for(removal.stops_serving)
    try:
        if removal.is_download and removal.keeps_folder:
            _discard_download(removal.location)
        else:
            _remove(removal.location)
        disk_cache.remove(prompts)
    except OSError as error:
        raise ServeError(f"cannot delete {error.filename}: {error.strerror}") from None


def disk_usage(removal: Removal) -> int:
    """The bytes that a removal frees.

    Links are not counted, except for blobs, which may link into a store that a Hub cache's
    repositories share.
    """
    location = removal.location
    if removal.is_link:
        return 0
    if removal.is_download and removal.keeps_folder:
        return _total_size(_unused_blobs(location.folder))
    if location.revision != MAIN and location.checkpoint:
        return _own_bytes(location.checkpoint, Repository(location.folder), location.revision)
    paths = (Path(top, name) for top, _, names in os.walk(location.folder) for name in names)
    shared = location.folder / "blobs" if location.in_hub else None
    return _total_size(path for path in paths if path.parent == shared or not path.is_symlink())


def _downloads_named(catalog: Catalog, name: str) -> list[Location]:
    """The locations with an unfinished download of this repository, or of this revision of it."""
    wanted = {form.casefold() for form in spellings(name)}
    return [
        location
        for location in catalog.locations
        if location.is_unfinished
        and wanted & {location.name.casefold(), location.name_to_resume.casefold()}
    ]


def _only_one(catalog: Catalog, name: str, locations: list[Location]) -> Location:
    """The one location that has this name. A short name is not enough to delete by."""
    names = [location.name for location in locations]
    if len(set(names)) > 1:
        raise ServeError(ambiguous(name, names))
    if locations:
        return locations[0]
    if name.startswith((".", "/", "~")):
        raise ServeError(f"{name} is a path: `rm` takes only the names that `mlxserve list` shows")
    raise catalog.not_found(name)


def _other_revisions(location: Location, catalog: Catalog) -> tuple[str, ...]:
    if location.revision != MAIN:
        return ()
    same_folder = (other for other in catalog.locations if other.folder == location.folder)
    return tuple(other.name for other in same_folder if other.revision != MAIN)


def _helpers(config: Config) -> Iterator[tuple[str, str]]:
    """Each setting that names a helper model: where it is set, and the name."""
    for setting in _HELPER_SETTINGS:
        if config.given.get(setting):
            yield f"{flag_name(setting)} or its variable", config.given[setting]
        if config.file.get(setting):
            yield f"`{setting}` in {config.path}", config.file[setting]
        for section, values in config.sections.items():
            if values.get(setting):
                yield f"the `{setting}` of {section} in {config.path}", values[setting]


def _is_lost(name: str, removal: Removal, catalog: Catalog) -> bool:
    """Whether the folder or the name in a setting would lead to no model after this removal."""
    path = Path(name).expanduser().absolute()
    if path.is_dir():
        return removal.takes_away(path)
    locations = catalog.locations_named(hub_id(name) or name)
    if not locations:
        # A short name that could mean several models means none.
        with contextlib.suppress(ServeError):
            locations = catalog.locations_named(catalog.require(name).id)
    if not locations or not locations[0].checkpoint or removal.is_download:
        return False
    return locations[0] == removal.location or removal.takes_away(locations[0].checkpoint)


def _unfollowed(path: Path) -> Path:
    """A path with every link resolved but its last part."""
    return path.parent.resolve() / path.name


def _require_removable(location: Location, catalog: Catalog) -> None:
    """Refuse a models folder itself, a folder outside one, or one that holds another model."""
    folder, root = location.folder, location.root
    nested = None if folder.is_symlink() else _nested_model(location, catalog)
    if folder == root:
        cause = f"{folder} is the models folder itself"
    elif not any(root.samefile(parent) for parent in _with_parents(folder.parent)):
        cause = f"a link leads out of {root}, to {folder.resolve()}"
    elif nested:
        cause = f"{folder} also holds {nested}"
    else:
        return
    raise ServeError(f"{location.name} was not removed: {cause}. Delete it yourself if you mean to")


def _with_parents(folder: Path) -> list[Path]:
    return [folder.resolve(), *folder.resolve().parents]


def _nested_model(location: Location, catalog: Catalog) -> str | None:
    """The name of another model that would be deleted with this one, if there is any."""
    folder = location.folder.resolve()
    for other in catalog.locations:
        if other != location and folder in _with_parents(other.folder.parent):
            return other.name
    return None


def _total_size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.exists())


def _unused_blobs(repository: Path) -> list[Path]:
    """The blobs, whole or partial, that no snapshot links to. A download links its own last."""
    used = {file.resolve() for file in repository.glob("snapshots/**/*")}
    return [blob for blob in repository.glob("blobs/*") if blob.resolve() not in used]


def _own_bytes(snapshot: Path, repository: Repository, revision: str) -> int:
    """The bytes of one revision's files that no other snapshot or revision uses."""
    if _is_shared(repository, revision):
        return 0
    files = filter(Path.is_file, snapshot.parent.glob("*/**/*"))
    own, shared = set[Path](), set[Path]()
    for file in files:
        if file.is_relative_to(snapshot):
            own.add(file.resolve())
        else:
            shared.add(file.resolve())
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


def _discard_download(location: Location) -> None:
    """Delete what an unfinished pull has fetched, and keep every revision that is complete."""
    with _locked(location):
        for blob in _unused_blobs(location.folder):
            blob.unlink()
        (location.folder / PULLING).unlink(missing_ok=True)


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
