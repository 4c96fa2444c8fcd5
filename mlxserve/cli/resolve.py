"""Turns MODEL into a folder. Only a command line can name a path or cause a download."""

import contextlib
import dataclasses
import logging
import re
import sys
from pathlib import Path
from typing import Any

from mlxserve.core.capabilities import speech_family
from mlxserve.core.checkpoint import SECOND_COPY, WEIGHT_PATTERNS, read_json, weight_files
from mlxserve.core.config import Config
from mlxserve.core.errors import ServeError, describe
from mlxserve.core.settings import Settings
from mlxserve.media.loader import Loader
from mlxserve.router.catalog import Entry, hub_cache, scan
from mlxserve.router.router import Router

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NEEDED = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", *WEIGHT_PATTERNS]


def resolve_model(settings: Settings) -> Entry:
    name = settings.model
    if not name:
        raise ServeError(
            "name a model with -m: a folder, a name in --models-dir or a Hugging Face id"
        )
    path = Path(name).expanduser()
    if path.is_dir():
        found = scan([path]).entries
        if len(found) > 1:
            raise ServeError(f"{name} holds {len(found)} models: name one, or use --models-dir")
        return found[0] if found else Entry.at(path.resolve().name, path)
    if path.exists():
        raise ServeError(f"{name} is a file: name the folder of a safetensors checkpoint")

    if entry := scan(settings.models_dir).find(name):
        return entry
    entry = scan([hub_cache()]).find(name)
    if entry and _is_whole(entry.path):
        return entry
    if entry or _HUB_ID.fullmatch(name):
        return _download(entry.id if entry else name, settings.trust_remote_code)
    if name.startswith((".", "/", "~")):
        raise ServeError(f"the folder {name} does not exist")
    raise scan([*settings.models_dir, hub_cache()]).not_found(name)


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
    loader = Loader(settings, allowlist=None)
    return Router(with_draft_folders(config), loader, entry, resolve_transcriber(settings)), entry


def _is_whole(snapshot: Path) -> bool:
    """An interrupted download leaves some of the files, and is resumed."""
    try:
        weight_files(snapshot)
        if speech_family(read_json(snapshot / "config.json")):
            return True
    except ServeError:
        return False
    vocabulary = any(snapshot.glob("tokenizer.json")) or any(snapshot.glob("*.model"))
    return vocabulary and all(
        (snapshot / each).exists() for each in ("config.json", "tokenizer_config.json")
    )


def _download(repository: str, with_code: bool) -> Entry:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """The hub leaves its bars open, and they would be drawn again after the answer."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
            bars.callback(self.close)

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    patterns = [*_NEEDED, "*.py"] if with_code else _NEEDED
    try:
        with contextlib.ExitStack() as bars:
            folder = snapshot_download(
                repository,
                allow_patterns=patterns,
                ignore_patterns=["*/*", SECOND_COPY],
                tqdm_class=Bar,
            )
    except Exception as error:
        raise ServeError(
            f"{repository} is not a local model, and downloading it from Hugging Face failed "
            f"({describe(error, 200)})"
        ) from error
    print(f"Downloaded {repository}", file=sys.stderr)
    return Entry.at(repository, Path(folder))
