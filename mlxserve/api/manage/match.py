"""POST /models/match: whether this server can stand in for a command's own copy of a model."""

from pathlib import Path
from typing import Any

import msgspec
from starlette.responses import Response

from mlxserve.api.server.http import HttpCall, json_response
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.router.router import Router
from mlxserve.settings.declared import OPTIONS, names_affecting
from mlxserve.settings.options import Affects
from mlxserve.settings.sources import Config

_ALWAYS = names_affecting(Affects.ANSWERS)
# These change no answer, so they have to agree only if the command was given them.
_IF_GIVEN = names_affecting(Affects.SPEED, Affects.ACCEPTED_MEDIA)


class MatchBody(msgspec.Struct):
    """A checkpoint's folder, its adapter's, and the settings that it must have."""

    path: str
    adapter: str | None = None
    settings: dict[str, Any] = {}

    @classmethod
    def of(cls, entry: Entry, config: Config) -> "MatchBody":
        names = _ALWAYS | _IF_GIVEN.intersection(config.given)
        names = {name for name in names if entry.task in OPTIONS[name].tasks}
        return cls(*_folders(entry), _values(entry, config, names))


class Match(msgspec.Struct):
    """The server's name for the model, and the settings in which it differs."""

    model: str
    differs: list[str]
    max_batch: int


async def match(router: Router, call: HttpCall, body: MatchBody) -> Response:
    """Say whether this server can stand in for a command's own copy of a model."""
    matches = []
    for entry in (await router.registry.rescan()).entries:
        if _folders(entry) == (body.path, body.adapter):
            # Any other name counts as different, so that no secret can be tested by guessing.
            own = _values(entry, router.config, _ALWAYS | _IF_GIVEN)
            differs = [name for name, value in body.settings.items() if own.get(name, ...) != value]
            max_batch = entry.settings(router.config).max_batch
            matches.append(Match(entry.id, sorted(differs), max_batch))
    if not matches:
        raise ServeError("it does not serve this model", Fault.MODEL_NOT_FOUND, "path")
    # A model's presets have the same folders.
    return json_response(min(matches, key=lambda found: len(found.differs)))


def _folders(entry: Entry) -> tuple[str, str | None]:
    return str(entry.path), _resolved(entry.adapter.folder) if entry.adapter else None


def _values(entry: Entry, config: Config, names: set[str]) -> dict[str, Any]:
    """A model's settings as JSON, with paths that mean the same from any working directory."""
    settings = entry.settings(config)
    values = {name: getattr(settings, name) for name in names}
    paths = {name for name in names if OPTIONS[name].type.is_path}
    return values | {name: _resolved(values[name]) for name in paths}


def _resolved(paths: Any) -> Any:
    if isinstance(paths, tuple):
        return list(map(_resolved, paths))
    return paths and str(Path(paths).expanduser().resolve())
