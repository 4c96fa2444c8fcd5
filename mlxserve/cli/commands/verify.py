"""`mlxserve verify`: compare the engine with the model's library, and print a report to share."""

import argparse
import os
import platform
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec
import psutil

from mlxserve import __version__
from mlxserve.cli import flags
from mlxserve.cli.terminal import note, print_json, print_table
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.tunings import tuning_for
from mlxserve.protocol import wire
from mlxserve.protocol.errors import ServeError, without_paths
from mlxserve.protocol.tuning import environment_for
from mlxserve.protocol.verification import Verification
from mlxserve.router.process.job import run_job
from mlxserve.settings.declared import Settings, flag_name
from mlxserve.settings.sources import Config
from mlxserve.settings.units import format_size

_LIBRARIES = ("mlx", "mlx-lm", "mlx-vlm", "transformers")
# The settings that change what is checked. The report names those that are not at their default.
_SETTINGS = (
    "dtype",
    "kv_bits",
    "draft_model",
    "adapter",
    "speculation",
    "optimizations",
    "max_batch",
    "context_length",
    "memory_limit",
    "prefix_cache_size",
    "disk_cache_size",
    "wired_limit",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_json(parser)
    flags.add_settings(parser, ("models_dir", *_SETTINGS), hidden=flags.LOCAL)


def main(arguments: argparse.Namespace, config: Config) -> None:
    from mlxserve.cli.local_server import own_router

    router, entry = own_router(config, "chat")
    if entry.task != "chat":
        raise ServeError(f"verify checks only chat models, and {entry.id}'s task is {entry.task}")
    settings = entry.settings(router.config)
    if settings.hostfile:
        raise ServeError("verify cannot check a model that is sharded by --hostfile")
    verification, failure = _run(
        wire.Open(str(entry.path), settings, tuning=tuning_for(entry, settings))
    )
    if verification is None:
        raise ServeError(failure or "the checks gave no report")
    failed = [check.name for check in verification.checks if check.status == "failed"]
    report = _describe(entry, settings) | msgspec.to_builtins(verification)
    del report["type"]
    report |= {"passed": not (failed or failure), "stopped_because": failure}
    report = _redacted(report, _paths(entry, settings))
    if arguments.json:
        print_json(report)
    else:
        _print(report)
    if failure:
        raise ServeError(f"the checks did not finish: {failure}")
    if failed:
        raise ServeError(f"{len(failed)} check(s) failed: {', '.join(failed)}")


def _run(command: wire.Open) -> tuple[Verification | None, str | None]:
    """Run the checks in a process that may import MLX. Returns the last report, and any failure."""
    report = None
    environment = environment_for(command.tuning.choices if command.tuning else {})
    try:
        for message in run_job("verify", command, command.settings, Verification, environment):
            _show_progress(report, message)
            report = message
    except ServeError as error:
        return report, error.message
    return report, None


def _show_progress(before: Verification | None, now: Verification) -> None:
    if not sys.stderr.isatty():
        return
    num_shown = len(before.checks) if before else 0
    if before is None:
        note(f"Loaded. Comparing the engine with {now.library}, which may take a few minutes")
    for check in now.checks[num_shown:]:
        note(f"{check.name}: {check.status}")


def _describe(entry: Entry, settings: Settings) -> dict[str, Any]:
    """The model, its settings and this computer."""
    release = platform.mac_ver()[0]
    system = f"macOS {release}" if release else f"{platform.system()} {platform.release()}"
    versions = {"mlxserve": __version__, "python": platform.python_version()}
    values = {name: getattr(settings, name) for name in _SETTINGS}
    chosen = {name: value for name, value in values.items() if value != getattr(Settings, name)}
    if settings.adapter:
        # Only the first is checked.
        chosen["adapter"] = settings.adapter[0]
    return {
        "model": entry.id,
        "family": entry.checkpoint.family,
        "precision": entry.checkpoint.precision,
        "settings": chosen,
        "system": f"{system} on {platform.machine()}",
        "memory_bytes": psutil.virtual_memory().total,
        "versions": versions | {name: metadata.version(name) for name in _LIBRARIES},
    }


def _paths(entry: Entry, settings: Settings) -> dict[str, str]:
    """The folders that a report might name, each with what is printed in its place."""
    names = {str(entry.path): entry.id}
    for folder in map(Path, filter(None, [settings.draft_model, *settings.adapter])):
        names[str(folder)] = folder.name
        if folder.parent.name == "snapshots":
            # In a Hugging Face cache, a model's own folder is named by a hash.
            names[str(folder)] = folder.parents[1].name
    names |= {sys.prefix: "<python>", tempfile.gettempdir(): "<tmp>", str(Path.home()): "~"}
    return {path: name for path, name in names.items() if path != os.sep}


def _redacted(value: Any, names: dict[str, str]) -> Any:
    """Replace folders in every string of a report, since a library's error may quote one."""
    if isinstance(value, dict):
        return {key: _redacted(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item, names) for item in value]
    if isinstance(value, str):
        return without_paths(value, names)
    return value


def _print(report: dict[str, Any]) -> None:
    typed = [
        flag_name(f"no_{name}") if value is False else f"{flag_name(name)} {value}"
        for name, value in report["settings"].items()
    ]
    kind = ", ".join(filter(None, [report["family"], report["precision"]]))
    memory = format_size(report["memory_bytes"])
    if report["peak_memory_bytes"]:
        memory += f", {format_size(report['peak_memory_bytes'])} at the peak"
    noise = f"{report['library']}'s own loop, which differs from itself by {report['noise']:.1e}"
    print_table(
        [
            ("model", f"{report['model']} ({kind})"),
            ("settings", " ".join(typed) or "the defaults"),
            ("chip", f"{report['device']} ({'GPU' if report['on_gpu'] else 'CPU'})"),
            ("memory", memory),
            ("system", report["system"]),
            ("versions", ", ".join(map(" ".join, report["versions"].items()))),
            ("computes in", report["number_type"]),
            ("reference", noise),
        ]
    )
    paths = report["fast_paths"].items()
    _print_section(
        ("FAST PATH", "IN USE"), [(name, f"no: {why}" if why else "yes") for name, why in paths]
    )
    _print_section(("OPTIMIZATION", "IN USE"), list(report["optimizations"].items()))
    checks = []
    for check in report["checks"]:
        cells: list[str | None] = [None, None, None]
        if check["error"] is not None:
            numbers = check["error"], report["tolerance"], check["largest"]
            cells = [f"{number:.1e}" for number in numbers]
        checks.append((check["name"], check["status"], *cells, check["detail"]))
    _print_section(("CHECK", "RESULT", "ERROR", "TOLERANCE", "LARGEST", "DETAIL"), checks)
    speeds = [
        (
            speed["workload"],
            f"{speed['engine']:.1f}",
            f"{speed['library']:.1f}" if speed["library"] else None,
        )
        for speed in report["speeds"]
    ]
    _print_section(("TOKENS/S", "MLXSERVE", report["library"].upper()), speeds)
    if report["stopped_because"]:
        print()
        print_table([("stopped", report["stopped_because"])])


def _print_section(heading: tuple[str, ...], rows: list[Any]) -> None:
    if rows:
        print()
        print_table([heading, *rows])
