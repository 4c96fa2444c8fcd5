"""Checks the settings, prints the welcome and runs the server."""

import argparse
import asyncio
import ipaddress
import logging
import sys
import threading
import webbrowser

from mlxserve.api.server.ports import listen, reachable_url
from mlxserve.api.server.server import serve
from mlxserve.cli.commands.serve.welcome import welcome
from mlxserve.cli.resolve import resolve_served
from mlxserve.cli.server_setup import check_settings, router_for
from mlxserve.cli.terminal import note
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.sources import Config, check_api_key
from mlxserve.system.owner import owner_link

log = logging.getLogger(__name__)


def main(arguments: argparse.Namespace, config: Config) -> None:
    settings = config.settings()
    check_settings(settings)
    check_api_key(config)
    needs_key = bool(settings.api_key) or config.named_keys() is not None
    # Before any download, so that a port in use fails at once.
    with listen(settings.host, settings.port) as listener:
        if not needs_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            log.warning("Anyone who can reach this machine can use this server: set --api-key")
        only = resolve_served(config) if settings.model else None
        host, port = listener.getsockname()[:2]

        def announce(entries: list[Entry]) -> None:
            log.info("%s", welcome(entries, host, port, needs_key))
            _offer_page(reachable_url(host, port), arguments.open)

        asyncio.run(serve(listener, router_for(config, only), announce))


def _offer_page(url: str, should_open: bool) -> None:
    """Print the owner's link, but only on a terminal: others may be able to read a log."""
    try:
        link = owner_link(url)
    except ServeError as error:
        log.log(
            logging.WARNING if should_open or sys.stderr.isatty() else logging.DEBUG, "%s", error
        )
        link = url
    else:
        if sys.stderr.isatty():
            note("To manage models and settings, run `mlxserve open`, or use this private link:")
            note(f"  {link}")
    if should_open:
        # Some browsers' commands return only when the browser is closed.
        threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()
