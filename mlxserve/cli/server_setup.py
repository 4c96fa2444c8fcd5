"""Checks a server's settings and makes its router, for every command that starts one."""

import logging
from importlib.util import find_spec

from mlxserve.cli.resolve import (
    pull_model,
    resolve_transcriber,
)
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.resolve import with_draft_folders
from mlxserve.hub.checkpoint.templates import read_chat_template
from mlxserve.media.allowlist import Allowlist
from mlxserve.media.loader import MediaLoader
from mlxserve.protocol.errors import ServeError
from mlxserve.router.router import Router
from mlxserve.settings.declared import Settings
from mlxserve.settings.sources import Config, check_one_model_settings

log = logging.getLogger(__name__)

_GRPC_MODULES = ("grpc", "grpc_health", "grpc_reflection")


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
