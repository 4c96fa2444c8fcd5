"""`mlxserve show`: describe one model, and say whether it fits in memory."""

import argparse

from mlxserve.cli.list import facts
from mlxserve.cli.terminal import print_json, print_table
from mlxserve.core.config import Config
from mlxserve.core.footprint import footprint
from mlxserve.core.units import format_size
from mlxserve.hub.catalog import scan_known
from mlxserve.hub.inspect import Depth, inspect_checkpoint


def main(arguments: argparse.Namespace, config: Config) -> None:
    entry = scan_known(config.settings()).require(arguments.name)
    settings = entry.settings(config)
    needed, limit = footprint(entry.stored_bytes), settings.memory_bytes
    usable = entry.usable_context(settings, limit) if needed <= limit else None
    about = facts(entry)
    if arguments.json:
        memory = {"memory_bytes": needed, "memory_limit_bytes": limit}
        print_json(about | memory | {"usable_context_length": usable})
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
    verdict = inspect_checkpoint(entry.path, Depth.EVERYTHING, entry.id)
    if refusal := verdict.refusal(settings.trust_remote_code):
        rows.append(("problem", refusal.message))
    print_table(rows)
