"""Reads settings from their three sources. Flag beats variable beats file."""

import difflib
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlxserve.core.errors import ServeError
from mlxserve.core.settings import OPTIONS, Settings, flag_name, variable_name

DEFAULT_FILE = "~/.config/mlxserve/config.toml"


@dataclass(frozen=True)
class Config:
    given: dict[str, Any] = field(default_factory=dict)
    file: dict[str, Any] = field(default_factory=dict)
    sections: dict[str, dict[str, Any]] = field(default_factory=dict)

    def settings(self, model_names: Iterable[str] = (), base_names: Iterable[str] = ()) -> Settings:
        """The server's settings, or those of the model that goes by these names.

        An adapter has its base's, except that it is not kept in memory because the base is.
        """
        values = dict(self.file)
        for name in base_names:
            section = self.sections.get(name.casefold(), {})
            values |= {key: section[key] for key in section.keys() - {"pin", "preload"}}
        for name in model_names:
            values |= self.sections.get(name.casefold(), {})
        return Settings(**values | self.given)


def load_config(flags: Mapping[str, Any], environ: Mapping[str, str]) -> Config:
    given = {}
    for name, option in OPTIONS.items():
        if flags.get(name) is not None:
            given[name] = _parse(name, flags[name], flag_name(name))
        elif text := environ.get(variable_name(name)):
            # Folders are listed as in PATH. Origins and names can hold a colon.
            items = text.split(os.pathsep) if option.metavar == "DIR" else re.split(r", *", text)
            value = items if option.repeatable else text
            given[name] = _parse(name, value, variable_name(name))

    named = flags.get("config") or environ.get(variable_name("config"))
    path = Path(named or DEFAULT_FILE).expanduser()
    if not named and not path.exists():
        return Config(given)
    table = _read_toml(path)
    models = table.pop("models", {})
    if not isinstance(models, dict) or not all(isinstance(each, dict) for each in models.values()):
        raise ServeError(f'{path}: `models` holds one section a model, such as [models."org/name"]')
    file = _anchored(_parse_table(table, str(path), per_model=False), path.parent)
    sections = {
        name.casefold(): _anchored(
            _parse_table(section, f'{path}, [models."{name}"]', per_model=True), path.parent
        )
        for name, section in models.items()
    }
    return Config(given, file, sections)


def _anchored(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The file must mean the same wherever the server is started from."""

    def anchored(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(anchored(each) for each in value)
        return str(folder / Path(value).expanduser())

    paths = (name for name in values if OPTIONS[name].metavar in ("DIR", "FILE"))
    return values | {name: anchored(values[name]) for name in paths}


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ServeError(f"cannot read the settings file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ServeError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ServeError(f"{path} is not valid TOML: {error}") from None


def _parse_table(table: dict[str, Any], where: str, per_model: bool) -> dict[str, Any]:
    values = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name not in OPTIONS:
            hint = ""
            if per_model and isinstance(value, dict):
                hint = "; a model's name that has a dot needs quotes"
            elif near := difflib.get_close_matches(name, OPTIONS, n=1):
                hint = f"; did you mean `{near[0]}`?"
            raise ServeError(f"{where}: unknown setting `{key}`{hint}")
        if per_model and not OPTIONS[name].per_model:
            raise ServeError(f"{where}: `{key}` is for the whole server; put it above the sections")
        if name in values:
            raise ServeError(f"{where}: `{name}` is set twice")
        values[name] = _parse(name, value, f"{where}: `{key}`")
    return values


def _parse(name: str, value: Any, where: str) -> Any:
    option = OPTIONS[name]
    items = value if option.repeatable and isinstance(value, list) else [value]
    if option.repeatable:
        # As `$UNSET:/models` leaves one. It would mean the current folder.
        items = [item for item in items if item != ""]
    try:
        if any(isinstance(item, list | dict) for item in items):
            raise ValueError("expected a single value")
        parsed = tuple(option.parse(str(item)) for item in items)
    except ValueError as error:
        raise ServeError(f"{where}: {error}, not {value!r}") from None
    if name == "adapter":
        _check_adapter_names(parsed, where)
    return parsed if option.repeatable else parsed[0]


def _check_adapter_names(folders: tuple[str, ...], where: str) -> None:
    """mlx-lm calls every adapter's folder `adapters`, unless told otherwise."""
    names = Counter(Path(each).name.casefold() for each in set(folders))
    if "latest" in names:
        raise ServeError(f"{where}: MODEL:latest means MODEL, so rename the folder `latest`")
    if twice := [name for name, count in names.items() if count > 1]:
        raise ServeError(f"{where}: two folders are named {twice[0]!r}: rename one, or link to it")
