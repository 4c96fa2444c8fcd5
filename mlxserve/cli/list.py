"""`mlxserve list`."""

import argparse
import time

from mlxserve.cli import library
from mlxserve.cli.terminal import note, one_line, print_json, print_table
from mlxserve.core.capabilities import modalities
from mlxserve.core.config import Config
from mlxserve.core.units import format_size
from mlxserve.hub.entry import Entry

_HEADINGS = ("NAME", "TASK", "SIZE", "QUANTIZATION", "INPUT", "CONTEXT", "MODIFIED")


def main(arguments: argparse.Namespace, config: Config) -> None:
    catalog = library.served(config.settings())
    wanted = (arguments.filter or "").casefold()
    entries = [each for each in catalog.entries if wanted in " ".join(each.names).casefold()]
    for warning in catalog.warnings:
        note(f"Warning: {warning}")
    if arguments.json:
        print_json([library.facts(entry) for entry in entries])
    elif arguments.quiet:
        for entry in entries:
            print(one_line(entry.id))
    else:
        print_table([_HEADINGS, *map(_row, entries)])
        if not catalog.entries:
            note(f"No models yet. Try `mlxserve pull {library.FIRST_MODEL}`")
        unserved = (each for each in catalog.places if not each.checkpoint)
        if count := sum(library.is_gguf(each) or library.is_unfinished(each) for each in unserved):
            note(f"Not shown: {count} unfinished or in GGUF. `mlxserve doctor` names them")


def _row(entry: Entry) -> list[object]:
    return [
        entry.id,
        entry.task,
        format_size(entry.stored_bytes) if entry.stored_bytes else "broken",
        entry.precision,
        ",".join(modalities(entry.task, entry.unsupported_inputs)),
        entry.context_length,
        time.strftime("%Y-%m-%d", time.localtime(entry.created)),
    ]
