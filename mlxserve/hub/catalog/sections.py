"""Finds the models that the sections of the settings file name, for a command that runs one."""

import functools
from dataclasses import replace

from mlxserve.hub.catalog.catalog import Catalog, known_folders, scan
from mlxserve.hub.catalog.entry import Entry
from mlxserve.settings.sources import Config


def resolve_sections_beside(only: Entry, config: Config) -> None:
    """Resolve the sections among this model and the others on disk, which may be the ones meant."""

    @functools.cache
    def catalog() -> Catalog:
        entries = scan(known_folders(config.settings())).entries
        names = [name for entry in entries if entry.path == only.path for name in entry.names]
        others = [entry for entry in entries if entry.path != only.path]
        return Catalog([replace(only, aliases=[*only.aliases, *names]), *others])

    def find(section: str, edited: Config) -> list[str]:
        # Most files name it in full or not at all, and then no folder is scanned.
        if Catalog([only]).find(section):
            return only.names
        names = catalog().section_model(section, edited)
        return only.names if names[0] == only.id else names

    config.resolve_sections(find)
