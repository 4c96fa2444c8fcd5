"""Turns a model's name, as typed on a command line, into a checkpoint on disk.

The name may be a path, and may cause a download. So a request's `model` must never come here.
"""

from collections.abc import Callable, Container
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlxserve.hub.catalog.catalog import known_folders, scan
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.repository import code_was_skipped
from mlxserve.hub.names import command, gguf_refusal, hub_id, not_an_id
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.declared import Settings
from mlxserve.settings.sources import Config

Downloader = Callable[[str, Settings], Entry]


def resolve(name: str, settings: Settings, download: Downloader) -> Entry:
    """Find a model by its folder, its name in the catalog or its Hugging Face id.

    `download` is called with the id of a repository that is absent or incomplete.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return _in_folder(name, path)
    if path.suffix == ".gguf":
        raise ServeError(gguf_refusal(name))
    if path.exists():
        raise ServeError(f"{name} is a file: name the folder of a safetensors checkpoint")
    if name.startswith((".", "/", "~")):
        raise ServeError(f"the folder {name} does not exist")

    repository = hub_id(name)
    catalog = scan(known_folders(settings))
    entry = catalog.find(repository or name)
    if entry:
        # A model that was pulled without its code is pulled again, once that code is trusted.
        needs_code = repository and settings.trust_remote_code and code_was_skipped(entry.path)
        if not needs_code:
            return entry
    locations = catalog.locations_named(repository or name)
    # An old repository may have no owner in its id, so `hub_id` would not know it.
    unfinished = [location.name for location in locations if location.is_unfinished]
    if unfinished:
        return download(unfinished[0], settings)
    if any(location.is_gguf for location in locations):
        raise ServeError(gguf_refusal(name))
    if repository:
        return download(repository, settings)
    entry = catalog.guess(name)
    if entry:
        return entry
    if ":" in name:
        raise ServeError(not_an_id(name))
    raise catalog.not_found(name)


def with_draft_folders(
    config: Config, download: Downloader, may_lack: Container[str] = ()
) -> Config:
    """A copy of the config in which each draft model's name is replaced by its folder.

    A worker can neither search the catalog nor download. A section in `may_lack` does without a
    drafter that cannot be found, so that one model's loss does not stop the others.
    """

    def resolved(values: dict[str, Any]) -> dict[str, Any]:
        if not values.get("draft_model"):
            return values
        try:
            entry = resolve(values["draft_model"], config.settings(), download)
        except ServeError as error:
            raise ServeError(f"--draft-model: {error.message}") from error
        return values | {"draft_model": str(entry.path)}

    sections, missing = {}, {}
    for name, values in config.sections.items():
        try:
            sections[name] = resolved(values)
        except ServeError as error:
            if name not in may_lack:
                raise
            sections[name], missing[name] = values | {"draft_model": ""}, error.message
    given, file = resolved(config.given), resolved(config.file)
    return replace(config, given=given, file=file, sections=sections, missing_drafters=missing)


def _in_folder(name: str, path: Path) -> Entry:
    """The one model in a folder, or an error that says what the folder holds instead."""
    catalog = scan([path])
    if len(catalog.entries) > 1:
        count = len(catalog.entries)
        raise ServeError(f"{name} holds {count} models: name one, or use --models-dir")
    if catalog.entries:
        return catalog.entries[0]
    for location in catalog.locations:
        if location.is_gguf:
            raise ServeError(gguf_refusal(name))
        if location.is_unfinished:
            resume = command("pull", location.name_to_resume)
            raise ServeError(f"{name} holds an unfinished download: resume it with {resume}")
    if (path / "adapter_config.json").exists():
        raise ServeError(f"{name} is a LoRA adapter: name its base with -m, and it with --adapter")
    return Entry.at(path.resolve().name, path)
