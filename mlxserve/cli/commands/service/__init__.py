"""`mlxserve service`: manage a server that starts at login, and restarts if it exits."""

import argparse
import functools

from mlxserve.cli import flags
from mlxserve.settings.sources import Config
from mlxserve.settings.types import COUNT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    add_action = functools.partial(flags.add_subcommand, actions)
    flags.add_server_arguments(
        add_action("install", "Start `serve` with these settings, now and at login.")
    )
    add_action("uninstall", "Stop the service, and remove it.")
    flags.add_json(add_action("status", "Say whether it is running."))
    add_action("restart", "Restart it, as after an upgrade or a change to the settings file.")
    logs = add_action("logs", "Print the end of its log.")
    logs.add_argument("-f", "--follow", action="store_true", help="and what is added to it")
    logs.add_argument(
        "-n",
        "--lines",
        type=flags.parsed_as(COUNT),
        default=50,
        metavar="N",
        help="(default: %(default)s)",
    )


def main(arguments: argparse.Namespace, config: Config) -> None:
    from mlxserve.cli.commands.service import command

    command.main(arguments, config)
