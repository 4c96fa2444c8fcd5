"""`mlxserve ps`: list the models that a running server has in memory."""

import argparse
from typing import Any

from mlxserve.cli import flags
from mlxserve.cli.commands.list import describe_drafter
from mlxserve.cli.terminal import print_json, print_table
from mlxserve.settings.sources import Config
from mlxserve.settings.units import format_size

_HEADINGS = ("NAME", "STATE", "MEMORY", "DEVICE", "CONTEXT", "DRAFTER", "REQUESTS", "UNLOADS")
_MEMORY_FIELDS = ("weight_bytes", "sequence_bytes", "prefix_cache_bytes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_json(parser)
    flags.add_settings(parser, flags.ADDRESS)


def main(arguments: argparse.Namespace, config: Config) -> None:
    from mlxserve.cli.running_server import RunningServer, in_memory

    models = in_memory(RunningServer(config.settings()).models())
    if arguments.json:
        print_json(models)
    else:
        print_table([_HEADINGS, *map(_row, models)])


def _row(model: dict[str, Any]) -> list[object]:
    """One model's row. A model that is still loading has few of the fields."""
    worker = model.get("worker", {})
    held = sum(worker.get(name, 0) for name in _MEMORY_FIELDS)
    requests = worker.get("running", 0) + worker.get("waiting", 0)
    state, seconds = model["status"]["value"], worker.get("expires_in")
    unloads = None if requests or state != "loaded" else "never"
    if seconds is not None:
        unloads = f"in {seconds:.0f} s" if seconds < 90 else f"in {seconds / 60:.0f} min"
    memory = format_size(held) if held else None
    context, drafter = model["context_length"], describe_drafter(model.get("drafter"))
    return [model["id"], state, memory, worker.get("device"), context, drafter, requests, unloads]
