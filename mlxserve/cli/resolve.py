"""Turns MODEL into a folder. Only a command line can name a path or cause a download."""

import dataclasses
from pathlib import Path
from typing import Any

from mlxserve.cli import library, wanted
from mlxserve.cli.repository import lacks_code
from mlxserve.core.config import Config
from mlxserve.core.errors import ServeError
from mlxserve.core.settings import Settings
from mlxserve.hub.catalog import scan
from mlxserve.hub.entry import Entry
from mlxserve.media.loader import MediaLoader
from mlxserve.router.router import Router


def resolve_model(settings: Settings) -> Entry:
    name = settings.model
    if not name:
        raise ServeError(
            "name a model with -m: a folder, a name in --models-dir or a Hugging Face id"
        )
    path = Path(name).expanduser()
    if path.is_dir():
        return _in_folder(name, path)
    if path.suffix == ".gguf":
        raise ServeError(library.gguf_refusal(name))
    if path.exists():
        raise ServeError(f"{name} is a file: name the folder of a safetensors checkpoint")
    if name.startswith((".", "/", "~")):
        raise ServeError(f"the folder {name} does not exist")

    repository = wanted.hub_id(name)
    catalog = library.known(settings)
    entry = catalog.find(repository or name)
    if entry and not (repository and settings.trust_remote_code and lacks_code(entry.path)):
        return entry
    places = library.places_named(catalog, repository or name)
    # An old repository may have no owner in its id.
    unfinished = [each.name for each in places if library.is_unfinished(each)]
    if not unfinished and any(map(library.is_gguf, places)):
        raise ServeError(library.gguf_refusal(name))
    if repository := next(iter(unfinished), repository):
        from mlxserve.cli.download import download

        return download(repository, settings)
    raise ServeError(wanted.not_an_id(name)) if ":" in name else catalog.not_found(name)


def _in_folder(name: str, path: Path) -> Entry:
    catalog = scan([path])
    if len(catalog.entries) > 1:
        count = len(catalog.entries)
        raise ServeError(f"{name} holds {count} models: name one, or use --models-dir")
    if catalog.entries:
        return catalog.entries[0]
    for place in catalog.places:
        if library.is_gguf(place):
            raise ServeError(library.gguf_refusal(name))
        if library.is_unfinished(place):
            resume = library.command("pull", place.name)
            raise ServeError(f"{name} holds an unfinished download: resume it with {resume}")
    if (path / "adapter_config.json").exists():
        raise ServeError(f"{name} is a LoRA adapter: name its base with -m, and it with --adapter")
    return Entry.at(path.resolve().name, path)


def resolve_transcriber(settings: Settings) -> Entry | None:
    if not settings.video_transcriber:
        return None
    entry = resolve_model(dataclasses.replace(settings, model=settings.video_transcriber))
    if entry.task != "speech":
        raise ServeError(f"--video-transcriber: {entry.id} is not a speech model")
    return entry


def with_draft_folders(config: Config) -> Config:
    """Every draft model's name as its folder, since a worker can neither search nor download."""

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
    return Config(resolved(config.given), resolved(config.file), sections)


def own_router(config: Config) -> tuple[Router, Entry]:
    """For a command's own model. Whoever types a file or a URL may read it."""
    settings = dataclasses.replace(config.settings(), allow_private_urls=True)
    entry = resolve_model(settings)
    loader = MediaLoader(settings, allowlist=None)
    router = Router(with_draft_folders(config), loader, entry, resolve_transcriber(settings))
    assert router.only
    return router, router.only
