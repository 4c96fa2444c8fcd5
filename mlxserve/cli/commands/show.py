"""`mlxserve show`: describe one model, and say whether it fits in memory."""

import argparse
import contextlib
from typing import Any

from mlxserve.cli import flags
from mlxserve.cli.commands.list import describe_drafter, facts
from mlxserve.cli.resolve import find_on_disk, model_name
from mlxserve.cli.terminal import print_json, print_table
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.tunings import UnusableTuningError, read_tuning
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.declared import OPTIONS, Settings
from mlxserve.settings.sources import Config
from mlxserve.settings.units import format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_json(parser)
    flags.add_settings(parser, (*flags.CATALOG, "draft_model", "dtype", "optimizations"))


def main(arguments: argparse.Namespace, config: Config) -> None:
    entry = find_on_disk(model_name(config, None), config)
    settings = entry.settings(config)
    needed, limit = entry.memory(settings).load_bytes, settings.memory_bytes
    usable = entry.usable_context(settings, limit) if needed <= limit else None
    about = facts(entry, config)
    if entry.drafter:
        about |= _served_drafter(entry.id, settings)
    defaults = config.preset_values(entry.preset) if entry.preset else {}
    defaults.pop("adapter", None)
    if entry.preset:
        about["settings"] = defaults
    about["optimizations"] = _optimizations(entry, settings)
    if arguments.json:
        print_json(about | {"memory_limit_bytes": limit, "usable_context_length": usable})
        return
    fit = "of" if needed <= limit else "which does not fit in"
    rows = [
        ("name", ", ".join(entry.names)),
        ("folder", entry.path),
        ("task", entry.task),
        ("family", about["family"]),
        ("size", format_size(entry.checkpoint.stored_bytes)),
        ("quantization", entry.checkpoint.precision),
        ("input", ", ".join(about["input_modalities"])),
        ("drafter", describe_drafter(about["drafter"])),
        ("context", entry.checkpoint.context_length),
        ("usable context", usable),
        ("memory", f"about {format_size(needed)}, {fit} {format_size(limit)}"),
    ]
    if entry.parent:
        rows.insert(1, ("preset of" if entry.preset else "adapter of", entry.parent.id))
    if entry.adapter:
        rows.append(("adapter", entry.adapter.folder))
    rows += [(name, OPTIONS[name].type.format(value)) for name, value in defaults.items()]
    if about["optimizations"]:
        rows.append(("optimizations", about["optimizations"]["summary"]))
    rows += [(f"no {kind}", reason) for kind, reason in entry.lost_inputs.items()]
    if about["problem"]:
        rows.append(("problem", about["problem"]["message"]))
    print_table(rows)


def _optimizations(entry: Entry, settings: Settings) -> dict[str, Any] | None:
    """What a chat model would run with. Only a tuning, or a worker, knows which defaults apply."""
    if entry.task != "chat":
        return None
    if not settings.optimizations:
        return {"tuned": False, "in_use": {}, "summary": "none, since they are turned off"}
    advice = "`mlxserve tune` may find more"
    try:
        tuning = None if settings.hostfile else read_tuning(entry, settings)
    except UnusableTuningError as error:
        tuning, advice = None, f"Its tuning is ignored: {error}"
    if tuning is None:
        summary = f"the defaults: one product for any gate and up projections. {advice}"
        return {"tuned": False, "in_use": None, "summary": summary}
    return {"tuned": True, "in_use": tuning.in_use, "summary": f"as tuned: {tuning.summary}"}


def _served_drafter(name: str, settings: Settings) -> dict[str, Any]:
    """The `drafter` field of a running server that has this model loaded, for its acceptance."""
    # Imported late, since httpx is slow to import and most models have no drafter.
    from mlxserve.cli.running_server import RunningServer

    with contextlib.suppress(ServeError):
        for model in RunningServer(settings).models():
            if model["id"] == name and model["status"]["value"] == "loaded":
                return {"drafter": model.get("drafter")}
    return {}
