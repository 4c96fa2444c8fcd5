"""`mlxserve open`: open a running server's page in the browser, as its owner."""

import argparse
import socket
import webbrowser

from mlxserve.cli import flags
from mlxserve.cli.terminal import note
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.sources import Config
from mlxserve.system.owner import ensure_token, owner_link


def add_arguments(parser: argparse.ArgumentParser) -> None:
    printed = parser.add_mutually_exclusive_group()
    printed.add_argument("--link", action="store_true", help="only print the link")
    printed.add_argument("--token", action="store_true", help="only print the owner's token")
    flags.add_settings(parser, flags.ADDRESS)


def main(arguments: argparse.Namespace, config: Config) -> None:
    from mlxserve.cli.running_server import RunningServer

    settings = config.settings()
    if arguments.token:
        print(ensure_token())
        return
    # The page at that address will read the token, so it has to be ours.
    _require_local(settings.host)
    server = RunningServer(settings)
    server.require_ours()
    url = server.url
    if arguments.link:
        print(owner_link(url))
    elif webbrowser.open(owner_link(url)):
        note(f"Opened {url}")
    else:
        raise ServeError("there is no browser to open: `mlxserve open --link` prints the link")


def _require_local(host: str) -> None:
    """Refuse another machine's address. Only this machine's own can be bound."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
    except OSError:
        raise ServeError(
            f"{host} is not this machine: run `mlxserve open --link` on the server's own"
        ) from None
