"""`mlxserve cancel`: end requests that a running server has in progress."""

import argparse

from mlxserve.cli import flags
from mlxserve.cli.terminal import one_line
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.settings.sources import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="+", metavar="ID", help="a request's id, as `ps` shows it")
    flags.add_settings(parser, flags.ADDRESS)


def main(arguments: argparse.Namespace, config: Config) -> None:
    from mlxserve.cli.running_server import RunningServer

    server = RunningServer(config.settings())
    missing = []
    for name in dict.fromkeys(arguments.ids):
        try:
            server.cancel(name)
        except ServeError as error:
            if error.fault is not Fault.NOT_FOUND:
                raise
            # One that has just ended must not keep the others running.
            missing.append(error.message)
        else:
            print(one_line(f"Cancelled {name}"))
    if missing:
        raise ServeError("; ".join(missing))
