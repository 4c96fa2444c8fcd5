"""Finds the model that a command means, and downloads it with a progress bar if need be."""

import dataclasses
import os
from pathlib import Path

from mlxserve.cli.terminal import note
from mlxserve.hub.catalog.catalog import (
    Catalog,
    known_folders,
    scan,
    scan_known,
    scan_served,
    specific_aliases,
)
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.resolve import resolve
from mlxserve.hub.catalog.sections import resolve_sections_beside
from mlxserve.hub.catalog.variants import with_variants
from mlxserve.hub.names import ForeignNameError, aliased, hub_id, is_foreign
from mlxserve.hub.search.on_disk import conversion_on_disk
from mlxserve.protocol.capabilities import TaskName
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.declared import Settings
from mlxserve.settings.presets import preset_key
from mlxserve.settings.sources import Config

_KINDS: dict[TaskName | None, str] = {
    None: "model",
    "chat": "chat model",
    "speech": "speech model",
    "tts": "text-to-speech model",
    "embedding": "embedding model",
    "rerank": "reranker",
}
_MAX_LISTED = 8


def with_model(config: Config, name: str) -> Config:
    """A copy of the config, as if -m had named this model."""
    return dataclasses.replace(config, given=config.given | {"model": name})


def split_model(words: list[str], config: Config, task: TaskName) -> tuple[Config, list[str]]:
    """Take the model off the front of a command's files or text, if it is there.

    The first word is the model if it names one on disk or is a Hugging Face id. Where the settings
    have a model, every word is input.
    """
    if words and not config.settings().model and names_a_model(words[0], config, task):
        return with_model(config, words[0]), words[1:]
    return config, words


def names_a_model(word: str, config: Config, task: TaskName) -> bool:
    """Whether a word of the command line is a model's name, and not a file or text."""
    # Unlike pathlib, these never raise, however long a prompt is.
    path = os.path.expanduser(word)  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        return Path(path).is_dir()
    catalog = with_variants(scan_known(config), config)
    if catalog.find(word) or preset_key(word) in config.presets:
        return True
    of_task = [entry for entry in catalog.entries if entry.task == task]
    if dataclasses.replace(catalog, entries=of_task).guess(word):
        return True
    # A missing file in a folder that exists is a typo, and must not start a download.
    return hub_id(word) is not None and not Path(word).parent.is_dir()


def model_name(config: Config, task: TaskName | None) -> str:
    """The name that the command was given, or else that of the only model on disk for this task."""
    named = config.settings().model
    if named:
        return named
    names = [
        entry.id
        for entry in scan_served(config).entries
        if task in (None, entry.task) and not entry.checkpoint.why_unloadable
    ]
    if not names:
        raise ServeError(
            "name a model with -m: a folder, a name in --models-dir or a Hugging Face id. "
            f"`mlxserve list` shows no {_KINDS[task]} that can run"
        )
    if len(names) > 1:
        listed = ", ".join(names[:_MAX_LISTED])
        if len(names) > _MAX_LISTED:
            listed += f" or {len(names) - _MAX_LISTED} more that `mlxserve list` shows"
        raise ServeError(f"name a model with -m, since there are several: {listed}")
    note(f"Using {names[0]}, the only {_KINDS[task]} here")
    return names[0]


def choose_model(config: Config, task: TaskName) -> Entry:
    """The model that `model_name` gives."""
    return resolve(model_name(config, task), config.settings(), pull_model)


def find_on_disk(name: str, config: Config) -> Entry:
    """The model that a name or a folder means. Nothing is downloaded."""
    catalog = with_variants(scan_known(config), config)
    if catalog.find(name) or not Path(name).expanduser().is_dir():
        return catalog.require(name)
    entry = resolve(name, config.settings(), pull_model)
    resolve_sections_beside(entry, config)
    return entry.configured(config)


def resolve_model(settings: Settings) -> Entry:
    """The model that -m names. An alias, or a conversion on disk, answers to an Ollama name."""
    name = settings.model
    assert name
    try:
        return resolve(name, settings, pull_model)
    except ServeError as error:
        catalog = scan(known_folders(settings))
        refusal = _as_foreign(name, error, catalog)
    target = follow_alias(name, settings)
    if target != name:
        return resolve(target, settings, pull_model)
    entry = conversion_on_disk(name, catalog)
    if entry is None:
        raise refusal
    note(f"Using {entry.id} for {name}")
    return entry


def resolve_or_offer(settings: Settings) -> Entry:
    """Like `resolve_model`, but it offers to download a conversion of an Ollama or GGUF name."""
    try:
        return resolve_model(settings)
    except ForeignNameError as refusal:
        # Imported late, like the download.
        from mlxserve.cli.offers import choose_conversion

        return resolve(choose_conversion(refusal, settings), settings, pull_model)


def follow_alias(name: str, settings: Settings) -> str:
    """The model that --alias gives a name, or else the name. A catch-all is only for requests."""
    return aliased(name, specific_aliases(settings.alias))


def _as_foreign(name: str, error: ServeError, catalog: Catalog) -> ForeignNameError:
    """The failure to resolve a name, if that may be Ollama's or a GGUF's. Any other is raised."""
    if isinstance(error, ForeignNameError):
        return error
    if any(location.is_gguf for location in catalog.locations_named(name)):
        return ForeignNameError.for_gguf(name)
    is_path = name.startswith((".", "/", "~")) or os.path.exists(name)  # noqa: PTH110
    if is_path or hub_id(name) or catalog.locations_named(name) or catalog.guess(name):
        raise error
    if is_foreign(name):
        return ForeignNameError.for_name(name)
    return ForeignNameError(name, error.message, f"{name!r} is not on disk", error.fault)


def resolve_served(config: Config, may_offer: bool = True) -> Entry:
    """Like `resolve_or_offer`, but -m may also name an adapter or a preset."""
    settings = config.settings()
    assert settings.model
    variant = _find_variant(settings.model, config)
    if variant is None:
        return resolve_or_offer(settings) if may_offer else resolve_model(settings)
    if config.given.get("adapter"):
        raise ServeError(f"--adapter is for a model, and {variant.id} is made from one already")
    return variant


def _find_variant(name: str, config: Config) -> Entry | None:
    if ":" not in name and not config.presets:
        return None
    catalog = with_variants(scan_known(config), config)
    catalog.refuse_unserved_preset(name)
    entry = catalog.find(name) or catalog.find(follow_alias(name, config.settings()))
    # A folder comes before a short name.
    if entry is None and not Path(name).expanduser().is_dir():
        entry = catalog.guess(name)
    return entry if entry and entry.parent else None


def pull_model(name: str, settings: Settings) -> Entry:
    """Download a model, with a progress bar."""
    # Imported late, since huggingface_hub is slow to import and most runs download nothing.
    from mlxserve.cli.download import pull

    return pull(name, settings)


def resolve_transcriber(settings: Settings) -> Entry | None:
    """The speech model that --video-transcriber names, if any."""
    if not settings.video_transcriber:
        return None
    entry = resolve(settings.video_transcriber, settings, pull_model)
    if entry.task != "speech":
        raise ServeError(f"--video-transcriber: {entry.id} is not a speech model")
    return entry
