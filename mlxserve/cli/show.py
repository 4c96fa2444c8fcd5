"""`mlxserve show`."""

import argparse

from mlxserve.cli import library
from mlxserve.cli.terminal import print_json, print_table
from mlxserve.core.config import Config
from mlxserve.core.footprint import footprint
from mlxserve.core.units import format_size


def main(arguments: argparse.Namespace, config: Config) -> None:
    catalog = library.known(config.settings())
    if (entry := catalog.find(arguments.name)) is None:
        raise catalog.not_found(arguments.name)
    settings = entry.settings(config)
    needed, limit = footprint(entry.stored_bytes), settings.memory_bytes
    usable = entry.usable_context(settings, limit) if needed <= limit else None
    facts = library.facts(entry)
    if arguments.json:
        memory = {"memory_bytes": needed, "memory_limit_bytes": limit}
        print_json(facts | memory | {"usable_context_length": usable})
        return
    verdict = "of" if needed <= limit else "which does not fit in"
    print_table(
        [
            ("name", ", ".join(entry.names)),
            ("folder", entry.path),
            ("task", entry.task),
            ("family", facts["family"]),
            ("size", format_size(entry.stored_bytes)),
            ("quantization", entry.precision),
            ("input", ", ".join(facts["input_modalities"])),
            ("context", entry.context_length),
            ("usable context", usable),
            ("memory", f"about {format_size(needed)}, {verdict} {format_size(limit)}"),
        ]
    )
