"""`mlxserve serve`: check the flags, print the welcome and run the server."""

import argparse

from mlxserve.cli import flags
from mlxserve.router.process import spawn
from mlxserve.settings.sources import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--open", action="store_true", help="open the page too, as its owner")
    flags.add_server_arguments(parser)


def main(arguments: argparse.Namespace, config: Config) -> None:
    spawn.start_early(config.settings().log_level)
    from mlxserve.cli.commands.serve import command

    command.main(arguments, config)
