"""Judges a model on the Hub from its configs, before any of its weights are fetched."""

from collections.abc import Callable
from dataclasses import replace

from mlxserve.hub.catalog.entry import Entry, stated_task
from mlxserve.hub.catalog.pairing import PairedDrafter, choose_drafter
from mlxserve.hub.catalog.repository import Repository
from mlxserve.hub.checkpoint import heads
from mlxserve.hub.checkpoint.drafters import MTP, DrafterFiles
from mlxserve.hub.checkpoint.files import VOCABULARIES, matching
from mlxserve.hub.checkpoint.inspect import inspect_checkpoint
from mlxserve.hub.checkpoint.memory import estimate_memory
from mlxserve.hub.checkpoint.weights import Listing
from mlxserve.hub.download.manifest import Manifest, link_copies
from mlxserve.hub.download.transfer import RemoteFile
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.declared import Settings


def _is_config(file: RemoteFile) -> bool:
    """Whether the verdict may read this file. Of the others it asks only whether they exist."""
    return file.name.endswith(".json") and not matching([file.name], *VOCABULARIES, "*.index.json")


def preview(
    manifest: Manifest,
    scratch: Repository,
    settings: Settings,
    on_progress: Callable[[int], None],
) -> Entry:
    """The entry that a pull would give. The configs that are missing are fetched into `scratch`."""
    cached, folder = manifest.cached, scratch.snapshot(manifest.commit)
    configs = list(filter(_is_config, manifest.files))
    link_copies(configs, manifest.commit, cached, scratch, on_progress)
    for file in manifest.files:
        path = folder / file.name
        if file.name not in manifest.weights and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    sizes = {file.name: file.size for file in manifest.files}
    checkpoint = inspect_checkpoint(folder, manifest.repository, stated_task(settings), sizes)
    checkpoint = replace(checkpoint, folder=cached.snapshot(manifest.commit))
    head = Listing.of_names(sizes, folder).head
    drafter = None
    if settings.speculation and head and not checkpoint.fault and heads.family(checkpoint.config):
        added_bytes = 0 if head in manifest.weights else sizes[head]
        own_head = PairedDrafter(DrafterFiles(MTP, checkpoint.folder, embedded=True), added_bytes)
        drafter = choose_drafter([own_head], estimate_memory(checkpoint, settings), settings)
    return Entry(manifest.name, checkpoint, drafter=drafter)


def lists_mtp_head(manifest: Manifest, scratch: Repository) -> bool:
    """Whether its file names or its index show an MTP head, once `preview` has run."""
    names = [file.name for file in manifest.files]
    try:
        return heads.lists_mtp_head(scratch.snapshot(manifest.commit), names)
    except ServeError:
        # The verdict names the fault, if it matters.
        return False
