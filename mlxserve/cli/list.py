"""`mlxserve list`: print the models on disk."""

import argparse
import time
from typing import Any

from mlxserve.cli.terminal import note, one_line, print_json, print_table
from mlxserve.core.capabilities import modalities
from mlxserve.core.config import Config
from mlxserve.core.units import format_size
from mlxserve.hub.catalog import scan_served
from mlxserve.hub.entry import Entry
from mlxserve.hub.inspect import Depth, inspect_checkpoint
from mlxserve.hub.names import SUGGESTED_MODEL

_HEADINGS = ("NAME", "TASK", "SIZE", "QUANTIZATION", "INPUT", "CONTEXT", "MODIFIED")


def main(arguments: argparse.Namespace, config: Config) -> None:
    catalog = scan_served(config.settings())
    wanted = (arguments.filter or "").casefold()
    entries = [entry for entry in catalog.entries if wanted in " ".join(entry.names).casefold()]
    for warning in catalog.warnings:
        note(f"Warning: {warning}")
    if arguments.json:
        print_json([facts(entry) for entry in entries])
    elif arguments.quiet:
        for entry in entries:
            print(one_line(entry.id))
    else:
        print_table([_HEADINGS, *map(_row, entries)])
        if not catalog.entries:
            note(f"No models yet. Try `mlxserve pull {SUGGESTED_MODEL}`")
        unserved = (location for location in catalog.locations if not location.checkpoint)
        if count := sum(location.is_gguf or location.is_unfinished for location in unserved):
            note(f"Not shown: {count} unfinished or in GGUF. `mlxserve doctor` names them")


def facts(entry: Entry) -> dict[str, Any]:
    """A model's JSON for `list` and `show`. Fields that GET /models also has keep its names."""
    return {
        "id": entry.id,
        "aliases": entry.aliases,
        "path": str(entry.path),
        "task": entry.task,
        "family": entry.family or None,
        "size_bytes": entry.stored_bytes,
        "precision": entry.precision,
        "input_modalities": modalities(entry.task, entry.unsupported_inputs),
        "context_length": entry.context_length,
        "created": entry.created,
    }


def _row(entry: Entry) -> list[object]:
    fault = inspect_checkpoint(entry.path, Depth.WEIGHTS, entry.id).fault
    return [
        entry.id,
        entry.task,
        "broken" if fault else format_size(entry.stored_bytes),
        entry.precision,
        ",".join(modalities(entry.task, entry.unsupported_inputs)),
        entry.context_length,
        time.strftime("%Y-%m-%d", time.localtime(entry.created)),
    ]
