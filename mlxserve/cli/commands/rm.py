"""`mlxserve rm`: delete models from the disk, after asking."""

import argparse
import sys

from mlxserve.cli.terminal import note, one_line
from mlxserve.hub.catalog.catalog import scan_known
from mlxserve.hub.remove import Removal, disk_usage, plan_removal, remove, require_unneeded
from mlxserve.hub.remove_drafters import drafter_effects
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.sources import Config
from mlxserve.settings.units import format_size


def main(arguments: argparse.Namespace, config: Config) -> None:
    catalog = scan_known(config)
    planned = (plan_removal(catalog, name, arguments.unfinished) for name in arguments.names)
    removals = list(dict.fromkeys(planned))
    for removal in removals:
        require_unneeded(removal, catalog, config)
    drafters = drafter_effects(removals, catalog, [config])
    removals += drafters.removals
    for sentence in drafters.notes:
        note(sentence)
    if not arguments.yes:
        _confirm(removals)
    for removal in removals:
        remove(removal, config.settings())
        print(one_line(f"Removed {_title(removal)}"))


def _title(removal: Removal) -> str:
    """Everything that a removal deletes, by name."""
    if removal.is_download:
        return f"the unfinished download of {removal.name}"
    return ", ".join([removal.name, *removal.revisions])


def _confirm(removals: list[Removal]) -> None:
    """List what would be deleted, and raise unless the user agrees."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise ServeError("there is no terminal to ask on: pass --yes to remove without asking")
    for removal in removals:
        amount = "only the link" if removal.is_link else format_size(disk_usage(removal))
        note(f"{_title(removal)}: {removal.location.folder} ({amount})")
    question = f"Delete {'these' if removals[1:] else 'it'}? [y/N] "
    print(question, end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise ServeError("nothing was removed")
