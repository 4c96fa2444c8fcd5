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
    memory_bytes = sum(worker.get(name, 0) for name in _MEMORY_FIELDS)
    requests = worker.get("running", 0) + worker.get("waiting", 0)
    state = model["status"]["value"]
    return [
        model["id"],
        state,
        format_size(memory_bytes) if memory_bytes else None,
        worker.get("device"),
        model["context_length"],
        describe_drafter(model.get("drafter")),
        requests,
        _describe_unload(worker.get("expires_in"), is_idle=state == "loaded" and not requests),
    ]


def _describe_unload(seconds: float | None, is_idle: bool) -> str | None:
    """When a model will unload. That is not known while it is busy."""
    if seconds is None:
        return "never" if is_idle else None
    if seconds < 90:
        return f"in {seconds:.0f} s"
    return f"in {seconds / 60:.0f} min"
