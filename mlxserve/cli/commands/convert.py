"""`mlxserve convert`: write a quantized copy of a model."""

import argparse
import dataclasses
from pathlib import Path

from mlxserve.cli import flags
from mlxserve.cli.resolve import model_name, resolve_model
from mlxserve.cli.terminal import note, one_line
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.convert import (
    Conversion,
    default_output,
    require_absent,
    require_convertible,
    staged,
)
from mlxserve.protocol.errors import ServeError
from mlxserve.router.process.job import run_job
from mlxserve.settings.sources import Config
from mlxserve.settings.units import format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument(
        "--bits",
        type=int,
        choices=(2, 3, 4, 5, 6, 8),
        default=4,
        help="the bits for each weight (default: 4)",
    )
    parser.add_argument(
        "--group-size",
        type=int,
        choices=(32, 64, 128),
        default=64,
        help="how many weights share a scale (default: 64)",
    )
    parser.add_argument(
        "-o", "--output", metavar="DIR", help="a new folder (default: where `list` finds it)"
    )
    flags.add_settings(parser, ("models_dir", "task", "trust_remote_code", "log_level"))


def main(arguments: argparse.Namespace, config: Config) -> None:
    output = Path(arguments.output).expanduser() if arguments.output else None
    if output:
        # Before a download that may take an hour.
        require_absent(output)
    name = model_name(config, "chat")
    # A download brings no drafter, since the copy has a new name and would not be paired with it.
    named = dataclasses.replace(config.settings([name]), model=name, speculation=False)
    entry = resolve_model(named).configured(config)
    require_convertible(entry)
    settings, bits = entry.settings(config), arguments.bits
    output = (output or default_output(entry, bits, settings)).absolute()
    with staged(output) as destination:
        note(f"Quantizing {entry.id} ({format_size(entry.checkpoint.stored_bytes)}) to {bits} bits")
        job = Conversion(
            str(entry.path),
            str(destination),
            bits,
            arguments.group_size,
            settings.trust_remote_code,
        )
        try:
            list(run_job("convert", job, settings, None))
        except ServeError as error:
            raise ServeError(f"cannot convert {entry.id}: {error.message}") from None
    size = format_size(Entry.at(output.name, output).checkpoint.stored_bytes)
    print(one_line(f"Wrote {output} ({size})"))
