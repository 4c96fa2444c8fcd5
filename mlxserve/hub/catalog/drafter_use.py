"""Which models on disk use a published drafter, and which lack one."""

import os
from pathlib import Path

from mlxserve.hub.catalog.catalog import Catalog
from mlxserve.hub.catalog.drafter_choice import (
    downloads_of,
    hub_name,
    published_on_disk,
    takes_any_drafter,
    worth_having,
)
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.heads import has_mtp_head
from mlxserve.hub.published import drafters_for
from mlxserve.settings.declared import Settings

# A file in a model's repository: its last pull declined the drafter.
DECLINED = ".mlxserve-no-drafter"
# A file in a drafter's repository: a model's pull made it, so it may go with its last model.
BROUGHT = ".mlxserve-brought"


def missing_drafter(entry: Entry, settings: Settings) -> str | None:
    """The Hub id of a drafter that a runnable model lacks, unless it was declined."""
    name = hub_name(entry.path)
    if entry.task != "chat" or not drafters_for(name) or not takes_any_drafter(settings):
        return None
    if entry.origin and os.access(entry.origin.folder / DECLINED, os.F_OK):
        return None
    wanted = worth_having(name, has_mtp_head(entry.path))
    if not wanted or published_on_disk(entry.path).keys() & wanted:
        return None
    return wanted[0].repository


def drafter_folders(entry: Entry) -> list[Path]:
    """The resolved repositories of a model's published drafters, finished or not."""
    return [
        repository.folder.resolve()
        for published in drafters_for(hub_name(entry.path))
        for repository in downloads_of(published, entry.path)
    ]


def users_of(folder: Path, catalog: Catalog) -> list[Entry]:
    """The models that the repository in this folder was published for."""
    return [entry for entry in catalog.models if folder.resolve() in drafter_folders(entry)]
