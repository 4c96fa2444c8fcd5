"""`mlxserve show`: describe one model, and say whether it fits in memory."""

import argparse

from mlxserve.cli.list import facts
from mlxserve.cli.terminal import print_json, print_table
from mlxserve.core.config import Config
from mlxserve.core.units import format_size
from mlxserve.hub.catalog import scan_known


def main(arguments: argparse.Namespace, config: Config) -> None:
    entry = scan_known(config).require(arguments.name)
    settings = entry.settings(config)
    needed, limit = entry.memory_bytes, settings.memory_bytes
    usable = entry.usable_context(settings, limit) if needed <= limit else None
    about = facts(entry, config)
    if arguments.json:
        print_json(about | {"memory_limit_bytes": limit, "usable_context_length": usable})
        return
    fit = "of" if needed <= limit else "which does not fit in"
    rows = [
        ("name", ", ".join(entry.names)),
        ("folder", entry.path),
        ("task", entry.task),
        ("family", about["family"]),
        ("size", format_size(entry.stored_bytes)),
        ("quantization", entry.precision),
        ("input", ", ".join(about["input_modalities"])),
        ("context", entry.context_length),
        ("usable context", usable),
        ("memory", f"about {format_size(needed)}, {fit} {format_size(limit)}"),
    ]
    rows += [(f"no {kind}", reason) for kind, reason in entry.lost_inputs.items()]
    if about["problem"]:
        rows.append(("problem", about["problem"]["message"]))
    print_table(rows)
