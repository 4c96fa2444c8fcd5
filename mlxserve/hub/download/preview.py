"""Judges a model on the Hub from its configs, before any of its weights are fetched."""

from collections.abc import Callable
from dataclasses import replace

from mlxserve.hub.catalog.entry import Entry, stated_task
from mlxserve.hub.catalog.pairing import PairedDrafter
from mlxserve.hub.catalog.repository import Repository
from mlxserve.hub.checkpoint import heads
from mlxserve.hub.checkpoint.drafters import MTP, drafter_kind
from mlxserve.hub.checkpoint.files import VOCABULARIES, matching, read_json
from mlxserve.hub.checkpoint.inspect import inspect_checkpoint
from mlxserve.hub.checkpoint.weights import Listing
from mlxserve.hub.download.manifest import Manifest, link_copies
from mlxserve.hub.download.pull_events import Outline
from mlxserve.hub.download.transfer import RemoteFile
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.declared import Settings


def is_config(file: RemoteFile) -> bool:
    """Whether the verdict may read this file. Of the others it asks only whether they exist."""
    return file.name.endswith(".json") and not matching([file.name], *VOCABULARIES, "*.index.json")


def preview(
    manifest: Manifest,
    scratch: Repository,
    settings: Settings,
    on_progress: Callable[[int], None],
) -> Entry:
    """The entry that a pull would give. The configs that are missing are fetched into `scratch`."""
    cached, outline = manifest.cached, scratch.snapshot(manifest.commit)
    configs = list(filter(is_config, manifest.files))
    link_copies(configs, manifest.commit, cached, scratch, on_progress)
    for file in manifest.files:
        path = outline / file.name
        if file.name not in manifest.weights and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    sizes = {file.name: file.size for file in manifest.files}
    verdict = inspect_checkpoint(outline, manifest.repository, stated_task(settings), sizes)
    entry = Entry.of(manifest.name, verdict)
    head = Listing.of_names(sizes, outline).head
    if settings.speculation and head and not entry.fault and heads.family(verdict.config):
        added_bytes = 0 if head in manifest.weights else sizes[head]
        entry = entry.with_drafter([PairedDrafter(MTP, added_bytes)], settings)
    return replace(entry, path=cached.snapshot(manifest.commit))


def outline_of(manifest: Manifest, scratch: Repository) -> Outline:
    """What pairs it with a drafter or a model, once `preview` has fetched its configs."""
    folder, names = scratch.snapshot(manifest.commit), [file.name for file in manifest.files]
    try:
        config = read_json(folder / "config.json")
        return Outline(config, drafter_kind(folder), heads.lists_mtp_head(folder, names))
    except ServeError:
        # The verdict names the fault, if it matters.
        return Outline({})
