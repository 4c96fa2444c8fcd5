"""`mlxserve serve`: check the flags, print the welcome and run the server."""

import argparse
import asyncio
import ipaddress
import logging
import sys
import threading
import webbrowser
from importlib.util import find_spec

from mlxserve.api.server.ports import listen
from mlxserve.api.server.server import serve
from mlxserve.cli.address import reachable_url
from mlxserve.cli.resolve import pull_model, resolve_model, resolve_transcriber
from mlxserve.cli.terminal import note
from mlxserve.cli.welcome import welcome
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.resolve import with_draft_folders
from mlxserve.hub.checkpoint.templates import read_chat_template
from mlxserve.media.allowlist import Allowlist
from mlxserve.media.loader import MediaLoader
from mlxserve.protocol.errors import ServeError
from mlxserve.router.router import Router
from mlxserve.settings.declared import Settings
from mlxserve.settings.sources import Config, check_one_model_settings
from mlxserve.system.owner import owner_link

log = logging.getLogger(__name__)

_GRPC_MODULES = ("grpc", "grpc_health", "grpc_reflection")


def main(arguments: argparse.Namespace, config: Config) -> None:
    settings = config.settings()
    check_settings(settings)
    # Before any download, so that a port in use fails at once.
    with listen(settings.host, settings.port) as listener:
        if not settings.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            log.warning("Anyone who can reach this machine can use this server: set --api-key")
        only = resolve_model(settings) if settings.model else None
        host, port = listener.getsockname()[:2]

        def announce(entries: list[Entry]) -> None:
            log.info("%s", welcome(entries, host, port, bool(settings.api_key)))
            _offer_page(reachable_url(host, port), arguments.open)

        asyncio.run(serve(listener, router_for(config, only), announce))


def _offer_page(url: str, opens: bool) -> None:
    """Print the owner's link on a terminal, since anything else may be a log that others read."""
    try:
        link = owner_link(url)
    except ServeError as error:
        log.log(logging.WARNING if opens or sys.stderr.isatty() else logging.DEBUG, "%s", error)
        link = url
    else:
        if sys.stderr.isatty():
            note("To manage models and settings, run `mlxserve open`, or use this private link:")
            note(f"  {link}")
    if opens:
        # Some browsers' commands return only when the browser is closed.
        threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()


def check_settings(settings: Settings) -> None:
    """Refuse settings with which a server could never start."""
    if settings.grpc_port is not None:
        require_grpc("--grpc-port")
    if settings.chat_template:
        read_chat_template(settings.chat_template)
    check_one_model_settings(settings)


def require_grpc(feature: str) -> None:
    """Raise unless the `grpc` extra is installed. `feature` is what needs it."""
    if not all(map(find_spec, _GRPC_MODULES)):
        raise ServeError(
            f"{feature} needs the `grpc` extra: in the clone, uv tool install '.[grpc]'"
        )


def router_for(config: Config, only: Entry | None) -> Router:
    """Make a server's router, which reads local media only from the allowed folders."""
    settings = config.settings()
    allowlist = Allowlist(settings.video_dir_allowlist)
    for warning in allowlist.warnings:
        log.warning("%s", warning)
    return Router(
        with_draft_folders(config, pull_model, may_lack=config.sections),
        MediaLoader(settings, allowlist),
        only,
        resolve_transcriber(settings),
    )
