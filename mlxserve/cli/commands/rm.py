"""`mlxserve rm`: delete models from the disk, after asking."""

import argparse
import sys

from mlxserve.cli import flags
from mlxserve.cli.terminal import note, one_line
from mlxserve.hub.catalog.catalog import scan_known
from mlxserve.hub.remove import Removal, disk_usage, plan_removal, remove, require_unneeded
from mlxserve.hub.remove_drafters import drafter_effects
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.sources import Config
from mlxserve.settings.units import format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_models(parser, "a name that `list` shows")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask first")
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--unfinished",
        action="store_true",
        default=None,
        help="discard only an unfinished download or update, and keep the model",
    )
    which.add_argument(
        "--finished",
        action="store_false",
        default=None,
        dest="unfinished",
        help="delete the model, where a download in another folder has its name too",
    )
    flags.add_settings(parser, ["models_dir"])


def main(arguments: argparse.Namespace, config: Config) -> None:
    if not arguments.names:
        raise ServeError("name the models to delete, as `mlxserve list` shows them")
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
    question = f"Delete {'these' if len(removals) > 1 else 'it'}? [y/N] "
    print(question, end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise ServeError("nothing was removed")
