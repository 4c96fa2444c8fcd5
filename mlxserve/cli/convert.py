"""`mlxserve convert`: write a quantized copy of a model."""

import argparse
import dataclasses
from pathlib import Path

import msgspec

from mlxserve.cli.resolve import resolve_model
from mlxserve.cli.terminal import note, one_line
from mlxserve.core import wire
from mlxserve.core.config import Config
from mlxserve.core.errors import ServeError, describe_exit
from mlxserve.core.scratch import remove_scratch_folders
from mlxserve.core.units import format_size
from mlxserve.hub.convert import (
    Conversion,
    default_output,
    require_absent,
    require_convertible,
    staged,
)
from mlxserve.hub.entry import Entry
from mlxserve.router.spawn import start_process


def main(arguments: argparse.Namespace, config: Config) -> None:
    output = Path(arguments.output).expanduser() if arguments.output else None
    if output:
        # Before a download that may take an hour.
        require_absent(output)
    named = dataclasses.replace(config.settings([arguments.name]), model=arguments.name)
    entry = resolve_model(named).configured(config)
    require_convertible(entry)
    settings, bits = entry.settings(config), arguments.bits
    output = (output or default_output(entry, bits, settings)).absolute()
    with staged(output) as destination:
        note(f"Quantizing {entry.id} ({format_size(entry.stored_bytes)}) to {bits} bits")
        job = Conversion(
            str(entry.path),
            str(destination),
            bits,
            arguments.group_size,
            settings.trust_remote_code,
        )
        if failure := _run(job, settings.log_level):
            raise ServeError(f"cannot convert {entry.id}: {failure}")
    size = format_size(Entry.at(output.name, output).stored_bytes)
    print(one_line(f"Wrote {output} ({size})"))


def _run(job: Conversion, log_level: str) -> str | None:
    """Convert in a process that may import MLX. Returns why it failed, if it did."""
    process, ours = start_process("convert", log_level)
    try:
        with ours, ours.makefile("rb") as lines:
            ours.sendall(msgspec.json.encode(job) + b"\n")
            if line := lines.readline():
                return msgspec.json.decode(line, type=wire.Failed).message
            status = process.wait()
            return f"the converter {describe_exit(status)}" if status else None
    finally:
        process.kill()
        process.wait()
        remove_scratch_folders(process.pid)
