"""Finds the drafters that a model could be served with, for the listings and the worker alike."""

import contextlib
from pathlib import Path

from mlxserve.hub.catalog.repository import Repository, hub_cache
from mlxserve.hub.checkpoint import drafters, heads
from mlxserve.hub.checkpoint.contents import stamp
from mlxserve.hub.checkpoint.drafters import DrafterFiles
from mlxserve.hub.checkpoint.fingerprint import trained_head_key
from mlxserve.hub.names import HUB_PREFIX, MAIN
from mlxserve.hub.published import Published, drafters_for
from mlxserve.settings.declared import Settings


def find_drafters(target: Path, settings: Settings) -> list[DrafterFiles]:
    """A model's drafters, with the best first. It is served with the first that fits."""
    if settings.speculation and settings.draft_model:
        folder = Path(settings.draft_model)
        return [DrafterFiles(drafters.drafter_kind(folder) or drafters.DRAFT_MODEL, folder)]
    if not takes_any_drafter(settings):
        return []
    has_own_head = heads.has_mtp_head(target)
    wanted = worth_having(hub_name(target), has_own_head)
    found = []
    for published, folder in published_on_disk(target).items():
        kind = drafters.drafter_kind(folder)
        if kind and published in wanted:
            found.append(DrafterFiles(kind, folder))
    if has_own_head:
        found.append(DrafterFiles(drafters.MTP, target, embedded=True))
        return found
    # The key is read from the weights, which most users are spared: they have trained no head.
    trained = drafters.trained_heads(settings)
    if trained and trained_head_key(target) in trained:
        found.append(DrafterFiles(drafters.TRAINED, drafters.trained_folder(target, settings)))
    return found


def takes_any_drafter(settings: Settings) -> bool:
    """Whether these settings let a model have a drafter that they do not name."""
    return settings.speculation and settings.draft_model is None and not settings.hostfile


def worth_having(name: str, has_own_head: bool) -> list[Published]:
    """The published drafters that would make the model of this Hub id faster."""
    return [
        published
        for published in drafters_for(name)
        if published.is_faster_than_own_head or not has_own_head
    ]


def published_on_disk(target: Path) -> dict[Published, Path]:
    """The folder of each published drafter of a checkpoint that has been downloaded."""
    found = {}
    for published in drafters_for(hub_name(target)):
        for repository in downloads_of(published, target):
            snapshot = repository.snapshots().get(MAIN)
            if snapshot:
                found[published] = snapshot
                break
    return found


def published_state(target: Path) -> int:
    """A number that changes when a published drafter of a checkpoint comes, changes or goes."""
    return hash(tuple(map(stamp, published_on_disk(target).values())))


def downloads_of(published: Published, target: Path) -> list[Repository]:
    """A drafter's repositories, finished or not, in its model's cache and in the usual one."""
    own_cache = [target.parents[2]] if _is_snapshot(target) else []
    found = []
    for cache in dict.fromkeys([*own_cache, hub_cache()]):
        # The folder is spelled as the Hub spells the id, which may differ from our table in case.
        wanted = Repository.named(published.repository, cache).folder.name.casefold()
        with contextlib.suppress(OSError):
            found += [
                Repository(path) for path in cache.iterdir() if path.name.casefold() == wanted
            ]
    return found


def hub_name(checkpoint: Path) -> str:
    """The Hub id that a checkpoint's path implies, in a Hub cache or in LM Studio's layout."""
    if _is_snapshot(checkpoint):
        return checkpoint.parents[1].name.removeprefix(HUB_PREFIX).replace("--", "/")
    return f"{checkpoint.parent.name}/{checkpoint.name}"


def _is_snapshot(folder: Path) -> bool:
    return folder.parent.name == "snapshots" and folder.parents[1].name.startswith(HUB_PREFIX)
