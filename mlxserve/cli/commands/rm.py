"""`mlxserve rm`: delete models from the disk, or presets from the settings, after asking."""

import argparse
import sys

from mlxserve.cli import flags
from mlxserve.cli.terminal import note, one_line
from mlxserve.hub.catalog.catalog import scan_known
from mlxserve.hub.catalog.variants import with_variants
from mlxserve.hub.remove import (
    Removal,
    disk_usage,
    plan_removal,
    preset_notes,
    remove,
    require_own_files,
    require_unneeded,
)
from mlxserve.hub.remove_drafters import drafter_effects
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.presets import Preset, preset_key
from mlxserve.settings.sources import Config
from mlxserve.settings.units import format_size
from mlxserve.settings.writer import delete_preset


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
    catalog = with_variants(scan_known(config), config)
    presets: dict[str, Preset] = {}
    planned = []
    for name in arguments.names:
        # If a model has the name too, its weights stay.
        preset = config.presets.get(preset_key(name))
        if preset and not arguments.unfinished:
            presets[preset.key] = preset
            continue
        entry = catalog.find(name)
        if entry and not arguments.unfinished:
            require_own_files(entry)
        planned.append(plan_removal(catalog, name, arguments.unfinished))
    removals = list(dict.fromkeys(planned))
    for removal in removals:
        require_unneeded(removal, catalog, config)
    drafters = drafter_effects(removals, catalog, [config])
    removals += drafters.removals
    lost = [sentence for removal in removals for sentence in preset_notes(removal, catalog)]
    for sentence in drafters.notes + lost:
        note(sentence)
    if not arguments.yes:
        _confirm(removals, list(presets.values()))
    for preset in presets.values():
        assert config.path
        delete_preset(config.path, preset.name)
        print(one_line(f"Removed the preset {preset.name}"))
    for removal in removals:
        remove(removal, config.settings())
        print(one_line(f"Removed {_title(removal)}"))


def _title(removal: Removal) -> str:
    """Everything that a removal deletes, by name."""
    if removal.is_download:
        return f"the unfinished download of {removal.name}"
    return ", ".join([removal.name, *removal.revisions])


def _confirm(removals: list[Removal], presets: list[Preset]) -> None:
    """List what would be deleted, and raise unless the user agrees."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise ServeError("there is no terminal to ask on: pass --yes to remove without asking")
    for removal in removals:
        amount = "only the link" if removal.is_link else format_size(disk_usage(removal))
        note(f"{_title(removal)}: {removal.location.folder} ({amount})")
    for preset in presets:
        note(f"the preset {preset.name}: only its section of the settings file")
    question = f"Delete {'these' if len(removals) + len(presets) > 1 else 'it'}? [y/N] "
    print(question, end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise ServeError("nothing was removed")
