"""Resolves the flags that name a model, downloading it with a progress bar if need be."""

import dataclasses
from typing import Any

from mlxserve.core.config import Config
from mlxserve.core.errors import ServeError
from mlxserve.core.settings import Settings
from mlxserve.hub.entry import Entry
from mlxserve.hub.resolve import resolve
from mlxserve.media.loader import MediaLoader
from mlxserve.router.router import Router


def resolve_model(settings: Settings) -> Entry:
    """The model that -m names."""
    name = settings.model
    if not name:
        raise ServeError(
            "name a model with -m: a folder, a name in --models-dir or a Hugging Face id"
        )
    return resolve(name, settings, _pull)


def _pull(name: str, settings: Settings) -> Entry:
    # Imported late, since huggingface_hub is slow to import and most runs download nothing.
    from mlxserve.cli.pull import pull

    return pull(name, settings)


def resolve_transcriber(settings: Settings) -> Entry | None:
    """The speech model that --video-transcriber names, if any."""
    if not settings.video_transcriber:
        return None
    entry = resolve_model(dataclasses.replace(settings, model=settings.video_transcriber))
    if entry.task != "speech":
        raise ServeError(f"--video-transcriber: {entry.id} is not a speech model")
    return entry


def with_draft_folders(config: Config) -> Config:
    """A copy of the config in which each draft model's name is replaced by its folder.

    A worker can neither search the catalog nor download.
    """

    def resolved(values: dict[str, Any]) -> dict[str, Any]:
        if not values.get("draft_model"):
            return values
        try:
            entry = resolve_model(
                dataclasses.replace(config.settings(), model=values["draft_model"])
            )
        except ServeError as error:
            raise ServeError(f"--draft-model: {error.message}") from error
        return values | {"draft_model": str(entry.path)}

    sections = {name: resolved(values) for name, values in config.sections.items()}
    return Config(resolved(config.given), resolved(config.file), sections, config.path)


def own_router(config: Config) -> tuple[Router, Entry]:
    """Make a router for a command that runs its model without a server.

    It may read any file or URL, since they come from the user's own command line.
    """
    settings = dataclasses.replace(config.settings(), allow_private_urls=True)
    entry = resolve_model(settings)
    loader = MediaLoader(settings, allowlist=None)
    router = Router(with_draft_folders(config), loader, entry, resolve_transcriber(settings))
    assert router.only
    router.only.require_runnable()
    return router, router.only
