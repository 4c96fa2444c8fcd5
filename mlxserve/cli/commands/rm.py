"""`mlxserve rm`: delete models from the disk, after asking."""

import argparse
import sys

from mlxserve.cli.terminal import note, one_line
from mlxserve.hub.catalog.catalog import scan_known
from mlxserve.hub.catalog.location import Location
from mlxserve.hub.remove import disk_usage, plan_removal, remove
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.sources import Config
from mlxserve.settings.units import format_size


def main(arguments: argparse.Namespace, config: Config) -> None:
    locations = plan_removal(scan_known(config), arguments.names)
    if not arguments.yes:
        _confirm(locations)
    for location in locations:
        remove(location)
        print(one_line(f"Removed {location.name}"))


def _confirm(locations: list[Location]) -> None:
    """List what would be deleted, and raise unless the user agrees."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise ServeError("there is no terminal to ask on: pass --yes to remove without asking")
    for location in locations:
        is_link = location.folder.is_symlink()
        what = "only the link" if is_link else format_size(disk_usage(location))
        note(f"{location.name}: {location.folder} ({what})")
    question = f"Delete {'these' if locations[1:] else 'it'}? [y/N] "
    print(question, end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise ServeError("nothing was removed")
