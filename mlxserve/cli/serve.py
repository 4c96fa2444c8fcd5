"""`mlxserve serve`: check the flags, print the welcome and run the server."""

import argparse
import asyncio
import ipaddress
import logging
from importlib.util import find_spec

from mlxserve.api.server import listen, serve
from mlxserve.cli.resolve import resolve_model, resolve_transcriber, with_draft_folders
from mlxserve.cli.welcome import welcome
from mlxserve.core.config import Config
from mlxserve.core.errors import ServeError
from mlxserve.core.settings import Settings
from mlxserve.hub.entry import Entry
from mlxserve.hub.templates import read_chat_template
from mlxserve.media.allowlist import Allowlist
from mlxserve.media.loader import MediaLoader
from mlxserve.router.router import Router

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

        asyncio.run(serve(listener, router_for(config, only), announce))


def check_settings(settings: Settings) -> None:
    """Refuse settings with which a server could never start."""
    if settings.grpc_port is not None:
        require_grpc("--grpc-port")
    if settings.chat_template:
        read_chat_template(settings.chat_template)
    for name in ("hostfile", "adapter"):
        if getattr(settings, name) and not settings.model:
            raise ServeError(
                f"--{name} is for one model: add -m, or set it in that model's section"
            )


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
        with_draft_folders(config),
        MediaLoader(settings, allowlist),
        only,
        resolve_transcriber(settings),
    )
