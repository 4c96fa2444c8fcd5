"""`mlxserve cancel`: end requests that a running server has in progress."""

import argparse

from mlxserve.cli import flags
from mlxserve.cli.terminal import one_line
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.sources import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="+", metavar="ID", help="a request's id, as `ps` shows it")
    flags.add_settings(parser, flags.ADDRESS)


def main(arguments: argparse.Namespace, config: Config) -> None:
    from mlxserve.cli.running_server import RunningServer

    ids = list(dict.fromkeys(arguments.ids))
    missing = RunningServer(config.settings()).cancel(ids)
    for request_id in ids:
        if request_id not in missing:
            print(one_line(f"Cancelled {request_id}"))
    if missing:
        raise ServeError("; ".join(missing.values()))
