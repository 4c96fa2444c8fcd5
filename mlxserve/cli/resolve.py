"""Resolves the flags that name a model, downloading it with a progress bar if need be."""

import dataclasses

from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.resolve import resolve, with_draft_folders
from mlxserve.media.loader import MediaLoader
from mlxserve.protocol.errors import ServeError
from mlxserve.router.router import Router
from mlxserve.settings.declared import Settings
from mlxserve.settings.sources import Config


def resolve_model(settings: Settings) -> Entry:
    """The model that -m names."""
    name = settings.model
    if not name:
        raise ServeError(
            "name a model with -m: a folder, a name in --models-dir or a Hugging Face id"
        )
    return resolve(name, settings, pull_model)


def pull_model(name: str, settings: Settings) -> Entry:
    """Download a model, with a progress bar."""
    # Imported late, since huggingface_hub is slow to import and most runs download nothing.
    from mlxserve.cli.commands.pull import pull

    return pull(name, settings)


def resolve_transcriber(settings: Settings) -> Entry | None:
    """The speech model that --video-transcriber names, if any."""
    if not settings.video_transcriber:
        return None
    entry = resolve_model(dataclasses.replace(settings, model=settings.video_transcriber))
    if entry.task != "speech":
        raise ServeError(f"--video-transcriber: {entry.id} is not a speech model")
    return entry


def own_router(config: Config) -> tuple[Router, Entry]:
    """Make a router for a command that runs its model without a server.

    It may read any file or URL, since they come from the user's own command line.
    """
    settings = dataclasses.replace(config.settings(), allow_private_urls=True)
    entry = resolve_model(settings)
    loader = MediaLoader(settings, allowlist=None)
    router = Router(
        with_draft_folders(config, pull_model), loader, entry, resolve_transcriber(settings)
    )
    assert router.only
    router.only.require_runnable()
    return router, router.only
