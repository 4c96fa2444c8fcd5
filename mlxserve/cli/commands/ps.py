"""`mlxserve ps`: list a running server's models in memory, and its requests in progress."""

import argparse
from typing import Any

from mlxserve.cli import flags
from mlxserve.cli.commands.list import describe_drafter
from mlxserve.cli.terminal import print_json, print_table
from mlxserve.protocol.clock import format_clock
from mlxserve.settings.sources import Config
from mlxserve.settings.units import format_size

_HEADINGS = ("NAME", "STATE", "MEMORY", "DEVICE", "CONTEXT", "DRAFTER", "REQUESTS", "UNLOADS")
_REQUEST_HEADINGS = ("REQUEST", "MODEL", "ROUTE", "CLIENT", "AGE", "STAGE", "PROGRESS")
_MEMORY_FIELDS = ("weight_bytes", "sequence_bytes", "prefix_cache_bytes", "adapter_bytes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_json(parser)
    flags.add_settings(parser, flags.ADDRESS)


def main(arguments: argparse.Namespace, config: Config) -> None:
    from mlxserve.cli.running_server import RunningServer, in_memory

    server = RunningServer(config.settings())
    known, requests = server.models(), server.requests()
    for model in known:
        model["requests"] = [request for request in requests if model["id"] in _models(request)]
    models = in_memory(known)
    if arguments.json:
        # A model that is not in memory yet may have requests that wait for it.
        print_json([model for model in known if model in models or model["requests"]])
        return
    print_table([_HEADINGS, *map(_row, models)])
    if requests:
        print()
        print_table([_REQUEST_HEADINGS, *map(_request_row, requests)])


def _row(model: dict[str, Any]) -> list[object]:
    """One model's row. A model that is still loading has few of the fields."""
    worker = model.get("worker", {})
    memory_bytes = sum(worker.get(name, 0) for name in _MEMORY_FIELDS)
    # The worker counts no quiet socket, and the list has only what this user may see.
    requests = max(worker.get("running", 0) + worker.get("waiting", 0), len(model["requests"]))
    state = model["status"]["value"]
    is_idle = state == "loaded" and not model["requests"]
    return [
        model["id"],
        state,
        format_size(memory_bytes) if memory_bytes else None,
        worker.get("device"),
        model["context_length"],
        describe_drafter(model.get("drafter")),
        requests,
        _describe_unload(worker.get("expires_in")) if is_idle else None,
    ]


def _models(request: dict[str, Any]) -> list[str]:
    return [request["model"], *request["other_models"]]


def _request_row(request: dict[str, Any]) -> list[object]:
    client = request["client"]
    if request["client_request_id"]:
        client += f" ({request['client_request_id']})"
    return [
        request["id"],
        ", ".join(_models(request)),
        request["route"],
        client,
        format_clock(request["age_seconds"]),
        request["stage"],
        _describe_progress(request),
    ]


def _describe_progress(request: dict[str, Any]) -> str | None:
    total, processed = request["prompt_tokens"], request["processed_tokens"]
    if amount := request["progress"]:
        return f"{amount['done']:,.0f} of {amount['total']:,.0f} {amount['unit']}"
    if request["stage"] == "decoding" and request["tokens_per_second"]:
        return f"{request['completion_tokens']:,} tokens at {request['tokens_per_second']}/s"
    if request["stage"] == "prefill" and processed is not None:
        return f"{processed:,} of {total:,} prompt tokens"
    return f"{total:,} prompt tokens" if total else None


def _describe_unload(seconds: float | None) -> str:
    """When an idle model will unload."""
    if seconds is None:
        return "never"
    if seconds < 90:
        return f"in {seconds:.0f} s"
    return f"in {seconds / 60:.0f} min"
