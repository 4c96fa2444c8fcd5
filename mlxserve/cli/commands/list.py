"""`mlxserve list`: print the models on disk."""

import argparse
import time
from typing import Any

from mlxserve.cli import flags
from mlxserve.cli.terminal import note, one_line, print_json, print_table
from mlxserve.hub.catalog.catalog import scan_served
from mlxserve.hub.catalog.entry import Entry, Problem
from mlxserve.hub.catalog.variants import with_variants
from mlxserve.hub.names import SUGGESTED_MODEL
from mlxserve.protocol.capabilities import modalities
from mlxserve.settings.sources import Config
from mlxserve.settings.units import format_size

_HEADINGS = ("NAME", "TASK", "SIZE", "QUANTIZATION", "INPUT", "CONTEXT", "MODIFIED", "PROBLEM")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("filter", nargs="?", metavar="TEXT", help="only names that contain this")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("-q", "--quiet", action="store_true", help="print only the names")
    flags.add_json(output)
    flags.add_settings(parser, flags.CATALOG)


def main(arguments: argparse.Namespace, config: Config) -> None:
    catalog = with_variants(scan_served(config), config)
    wanted = (arguments.filter or "").casefold()
    entries = [entry for entry in catalog.entries if wanted in " ".join(entry.names).casefold()]
    for warning in catalog.warnings + catalog.preset_warnings():
        note(f"Warning: {warning}")
    if arguments.json:
        print_json([facts(entry, config) for entry in entries])
    elif arguments.quiet:
        for entry in entries:
            print(one_line(entry.id))
    else:
        print_table([_HEADINGS, *(_row(entry, config) for entry in entries)])
        if not catalog.entries:
            note(f"No models yet. Try `mlxserve pull {SUGGESTED_MODEL}`")
        unserved = [
            location
            for location in catalog.locations
            if not location.checkpoint and (location.is_gguf or location.is_unfinished)
        ]
        if unserved:
            note(f"Not shown: {len(unserved)} unfinished or in GGUF. `mlxserve doctor` names them")


def problem_of(entry: Entry, config: Config) -> Problem | None:
    settings = entry.settings(config)
    return entry.problem(settings, settings.memory_bytes)


def facts(entry: Entry, config: Config) -> dict[str, Any]:
    """A model's JSON for `list` and `show`."""
    settings = entry.settings(config)
    return entry.facts(settings, settings.memory_bytes) | {"path": str(entry.path)}


def describe_drafter(drafter: dict[str, Any] | None) -> str | None:
    """A model's `drafter` field in words."""
    if drafter is None:
        return None
    acceptance = drafter["acceptance"]
    if acceptance is None:
        return str(drafter["name"])
    verdict = ", looks broken" if drafter.get("looks_broken") else ""
    return f"{drafter['name']} ({acceptance:.0%} accepted{verdict})"


def _row(entry: Entry, config: Config) -> list[object]:
    problem = problem_of(entry, config)
    size = format_size(entry.checkpoint.stored_bytes)
    if entry.preset:
        size = "preset"
    elif entry.adapter:
        size = format_size(entry.adapter.weight_bytes)
    if problem and problem.kind == "broken":
        size = "broken"
    return [
        entry.id,
        entry.task,
        size,
        entry.checkpoint.precision,
        ",".join(modalities(entry.task, entry.unsupported_inputs)),
        entry.checkpoint.context_length,
        time.strftime("%Y-%m-%d", time.localtime(entry.created)),
        problem.message if problem else None,
    ]
