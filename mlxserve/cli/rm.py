"""`mlxserve rm`."""

import argparse
import logging
import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

from mlxserve.cli import library
from mlxserve.cli.repository import Repository
from mlxserve.cli.terminal import note, one_line
from mlxserve.core.config import Config
from mlxserve.core.errors import ServeError
from mlxserve.core.units import format_size
from mlxserve.hub.catalog import Catalog, Place


def main(arguments: argparse.Namespace, config: Config) -> None:
    catalog = library.known(config.settings())
    # Every name is checked before anything is deleted.
    places = list(dict.fromkeys(_find(catalog, name) for name in arguments.names))
    for place in places:
        _require_removable(place, catalog)
    if not arguments.yes:
        _ask(places)
    for place in places:
        try:
            _remove(place)
        except OSError as error:
            raise ServeError(f"cannot delete {error.filename}: {error.strerror}") from None
        print(one_line(f"Removed {place.name}"))


def _find(catalog: Catalog, name: str) -> Place:
    places = library.places_named(catalog, name)
    # Beside a whole model of its name, an unfinished download is the smaller loss.
    unfinished = [each for each in places if not each.checkpoint and library.is_unfinished(each)]
    if len({each.name for each in places}) > 1:
        raise ServeError(f"{name} could be {' or '.join(each.name for each in places)}: say which")
    if places:
        return (unfinished or places)[0]
    if name.startswith((".", "/", "~")):
        raise ServeError(f"{name} is a path: `rm` takes only the names that `mlxserve list` shows")
    raise catalog.not_found(name)


def _require_removable(place: Place, catalog: Catalog) -> None:
    folder, root = place.folder, place.root
    if folder == root:
        cause = f"{folder} is the models folder itself"
    elif not any(root.samefile(each) for each in _lineage(folder.parent)):
        cause = f"a link leads out of {root}, to {folder.resolve()}"
    elif not folder.is_symlink() and (held := _held(place, catalog)):
        cause = f"{folder} also holds {held}"
    else:
        return
    raise ServeError(f"{place.name} was not removed: {cause}. Delete it yourself if you mean to")


def _lineage(folder: Path) -> list[Path]:
    return [folder.resolve(), *folder.resolve().parents]


def _held(place: Place, catalog: Catalog) -> str | None:
    """Another model that would go with it."""
    others = (each for each in catalog.places if each != place)
    inside = (each for each in others if place.folder.resolve() in _lineage(each.folder.parent))
    return next((each.name for each in inside), None)


def _ask(places: list[Place]) -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise ServeError("there is no terminal to ask on: pass --yes to remove without asking")
    for place in places:
        is_link = place.folder.is_symlink()
        what = "only the link" if is_link else format_size(_size(place))
        note(f"{place.name}: {place.folder} ({what})")
    print(f"Delete {'these' if places[1:] else 'it'}? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise ServeError("nothing was removed")


def _size(place: Place) -> int:
    """A blob may be a link into the store that a hub cache's repositories share."""
    paths = (Path(top, name) for top, _, names in os.walk(place.folder) for name in names)
    shared = place.folder / "blobs" if place.in_hub else None
    owned = (each for each in paths if each.parent == shared or not each.is_symlink())
    return sum(each.stat().st_size for each in owned if each.exists())


def _remove(place: Place) -> None:
    if place.folder.is_symlink():
        place.folder.unlink()
    elif place.in_hub:
        _remove_repository(place)
    else:
        shutil.rmtree(place.folder)
    publisher = place.folder.parent
    if publisher != place.root and not publisher.is_symlink() and not any(publisher.iterdir()):
        publisher.rmdir()


def _remove_repository(place: Place) -> None:
    from huggingface_hub import DeleteCacheStrategy

    def refuse() -> NoReturn:
        raise ServeError(f"{place.name} is being pulled: stop that first")

    # It logs a failure with a traceback, and goes on.
    logging.getLogger("huggingface_hub").setLevel(logging.CRITICAL)
    with Repository(place.folder).locked(refuse):
        # The library also frees the shared blobs that no other repository uses.
        DeleteCacheStrategy(
            expected_freed_size=0,
            repos=frozenset([place.folder]),
            blobs=frozenset(),
            refs=frozenset(),
            snapshots=frozenset(),
            cache_dir=place.folder.parent,
        ).execute()
        if place.folder.exists():
            shutil.rmtree(place.folder)
