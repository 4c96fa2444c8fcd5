"""Reads settings from flags, environment variables and the settings file, in that precedence."""

import difflib
import json
import os
import re
import stat
import tomllib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlxserve.protocol.errors import ServeError
from mlxserve.settings.declared import OPTIONS, Settings, flag_name, variable_name
from mlxserve.settings.keys import Key, hash_secret, parse_keys
from mlxserve.settings.presets import Preset, preset_name, require_preset_setting
from mlxserve.settings.types import JSON_OBJECT, MESSAGES, SECRET, STOP_STRINGS

DEFAULT_FILE = "~/.config/mlxserve/config.toml"
_Names = tuple[str, ...]
BYTE_ORDER_MARK = "\ufeff"
# Gives the names of the model that a section means, with its id first, or raises ServeError.
ModelFinder = Callable[[str, "Config"], list[str]]


@dataclass(frozen=True)
class ResolvedSections:
    """Which model each section means, for those that are not headed by a model's own name."""

    find: ModelFinder | None = None
    # The id of the model that each short name or alias means, in lower case.
    models: dict[str, str] = field(default_factory=dict)
    # Why each of the others means no model.
    failures: dict[str, str] = field(default_factory=dict)


@dataclass
class Config:
    """The parsed settings from every source, before they are merged for one model.

    A server's Config changes when its file is edited. So keep the Config, and not its Settings.
    """

    # From flags and environment variables.
    given: dict[str, Any] = field(default_factory=dict)
    # The settings file's top level, and its section for each model.
    file: dict[str, Any] = field(default_factory=dict)
    sections: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The settings file, which need not exist if it is the default one.
    path: Path | None = None
    # The file's [keys], or None without that table. Even an empty one makes requests need a key.
    keys: tuple[Key, ...] | None = None
    # The file's [presets.NAME] sections, by `preset_key`.
    presets: dict[str, Preset] = field(default_factory=dict)
    resolved: ResolvedSections = field(default_factory=ResolvedSections, compare=False)
    # The sections whose `draft_model` could not be found, each with the cause.
    missing_drafters: dict[str, str] = field(default_factory=dict, compare=False)
    # Each is called when the keys may have changed.
    key_watchers: set[Callable[[], None]] = field(
        default_factory=set, init=False, repr=False, compare=False
    )
    # A cache, keyed by the sections that apply, since a listing asks for hundreds of models.
    _merged: dict[tuple[_Names, _Names], Settings] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def update(self, edited: "Config") -> None:
        """Take another Config's file values as this one's."""
        self.file, self.sections, self.resolved = edited.file, edited.sections, edited.resolved
        self.presets = edited.presets
        self._merged = {}

    def set_keys(self, keys: tuple[Key, ...] | None) -> None:
        self.keys = keys
        for watcher in list(self.key_watchers):
            watcher()

    def named_keys(self) -> tuple[Key, ...] | None:
        """The keys that the server accepts by name, or None if it asks for none."""
        return self.keys if self.settings().named_keys else None

    def key_warnings(self) -> list[str]:
        """A warning if other users of this machine can read a secret of [keys], or add one."""
        if self.keys is None or self.path is None:
            return []
        try:
            mode = self.path.stat().st_mode
        except OSError:
            return []
        if mode & stat.S_IWOTH:
            return [f"Other users can add a key to {self.path}: `chmod 600` it"]
        if mode & (stat.S_IRGRP | stat.S_IROTH) and any(key.is_plain for key in self.keys):
            return [f"Other users can read the secrets of [keys] in {self.path}: `chmod 600` it"]
        return []

    def override(self, **values: Any) -> None:
        """Change settings as if their flags had been given."""
        self.given = self.given | values
        self._merged = {}

    def resolve_sections(self, find: ModelFinder) -> None:
        """Work out which model each section means. Until then, only a model's own names count."""
        sections, resolved = self.sections, ResolvedSections(find)
        for section in sections:
            try:
                names = [name.casefold() for name in find(section, self)]
            except ServeError as error:
                resolved.failures[section] = error.message
                continue
            if section not in names:
                resolved.models[section] = names[0]
        # This runs on a scan's thread, and an `update` may have replaced the sections meanwhile.
        if sections is self.sections:
            self.resolved, self._merged = resolved, {}

    def section_names(self, model_names: Iterable[str]) -> list[str]:
        """The names that a model's sections may have. A later one overrides an earlier one."""
        own_names = list(model_names)
        folded = [name.casefold() for name in own_names]
        indirect = [section for section, model in self.resolved.models.items() if model in folded]
        return [*indirect, *own_names]

    def section_warnings(self) -> list[str]:
        """A warning for each section, or line of one, that has no effect."""
        warnings = [
            f'[models."{section}"] in the settings file applies to no model: {cause}'
            for section, cause in self.resolved.failures.items()
        ]
        for section, cause in self.missing_drafters.items():
            warnings.append(f'[models."{section}"] runs without its drafter: {cause}')
        for section, model in self.resolved.models.items():
            if self.sections.get(section, {}).get("trust_remote_code"):
                warnings.append(
                    f'`trust_remote_code` in [models."{section}"] is ignored, since that name '
                    f'could come to mean another model: write [models."{model}"]'
                )
        return warnings

    def adapter_names(self) -> set[str]:
        """The name of every adapter's folder, whichever model it is for, in lower case."""
        tables = [self.given, self.file, *self.sections.values()]
        folders = [folder for table in tables for folder in table.get("adapter", ())]
        return {Path(folder).name.casefold() for folder in folders}

    def settings(self, model_names: Iterable[str] = (), base_names: Iterable[str] = ()) -> Settings:
        """The server's settings or, given a model's names, that model's.

        An adapter inherits its base model's section, which `base_names` finds.
        """
        # Taken first, so that a scan's thread cannot cache an old value after an `update`.
        merged = self._merged
        key = self._applicable_sections(model_names), self._applicable_sections(base_names)
        if key not in merged:
            merged[key] = self._merge(*key)
        return merged[key]

    def preset_values(self, preset: Preset) -> dict[str, Any]:
        """What a preset sets for requests, but for what a flag or a variable overrides."""
        return {name: value for name, value in preset.values.items() if name not in self.given}

    def _applicable_sections(self, names: Iterable[str]) -> _Names:
        folded = map(str.casefold, self.section_names(names))
        return tuple(name for name in folded if name in self.sections)

    def _section(self, name: str) -> dict[str, Any]:
        """A section's settings. Only one with a model's own name can trust its code."""
        section = self.sections.get(name, {})
        if name in self.resolved.models and section.get("trust_remote_code"):
            return {key: value for key, value in section.items() if key != "trust_remote_code"}
        return section

    def _merge(self, model_names: _Names, base_names: _Names) -> Settings:
        values = dict(self.file)
        for name in base_names:
            section = self._section(name)
            values |= {key: value for key, value in section.items() if OPTIONS[key].inherited}
        for name in model_names:
            values |= self._section(name)
        return Settings(**values | self.given)


def load_config(flags: Mapping[str, Any], environ: Mapping[str, str]) -> Config:
    """Parse and validate every source. An error names the flag, variable or key at fault."""
    given = {}
    for name in OPTIONS:
        variable = variable_name(name)
        if flags.get(name) is not None:
            given[name] = parse_value(name, flags[name], flag_name(name))
        elif environ.get(variable):
            given[name] = parse_value(name, _split_variable(name, environ[variable]), variable)

    named = flags.get("config") or environ.get(variable_name("config"))
    path = Path(named or DEFAULT_FILE).expanduser()
    if not named and not path.exists():
        return Config(given, path=path)
    return parse_file(read_file(path), path, given)


def _split_variable(name: str, text: str) -> str | list[str]:
    """The items in a repeatable setting's variable, or else its text."""
    option = OPTIONS[name]
    if not option.repeatable:
        return text
    # Folders are separated as in PATH. Other lists use commas, since URLs hold colons.
    if option.type.is_path:
        return text.split(os.pathsep)
    return re.split(r", *", text)


def read_file(path: Path) -> str:
    """Return the settings file's text, with any byte order mark and line endings as they are."""
    try:
        return path.read_bytes().decode()
    except OSError as error:
        raise ServeError(f"cannot read the settings file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ServeError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def parse_file(text: str, path: Path, given: dict[str, Any]) -> Config:
    """Parse and validate the text of the settings file at `path`."""
    try:
        table = tomllib.loads(text.removeprefix(BYTE_ORDER_MARK))
    except tomllib.TOMLDecodeError as error:
        raise ServeError(f"{path} is not valid TOML: {error}") from None
    keys = parse_keys(table.pop("keys"), str(path)) if "keys" in table else None
    presets = _parse_presets(table.pop("presets", {}), path)
    models = table.pop("models", {})
    if not isinstance(models, dict) or not all(
        isinstance(section, dict) for section in models.values()
    ):
        raise ServeError(f'{path}: `models` holds one section a model, such as [models."org/name"]')
    file = _anchored(_parse_table(table, str(path), per_model=False), path.parent)
    sections = {
        name.casefold(): _anchored(
            _parse_table(section, f'{path}, [models."{name}"]', per_model=True), path.parent
        )
        for name, section in models.items()
    }
    return Config(given, file, sections, path, keys=keys, presets=presets)


def _parse_presets(sections: Any, path: Path) -> dict[str, Preset]:
    if not isinstance(sections, dict) or not all(isinstance(s, dict) for s in sections.values()):
        raise ServeError(f"{path}: `presets` holds one section a preset, such as [presets.coder]")
    presets: dict[str, Preset] = {}
    for name, section in sections.items():
        try:
            preset = parse_preset(name, section, path.parent)
            if preset.key in presets:
                raise ServeError(f"that is the same name as {presets[preset.key].name}")
        except ServeError as error:
            heading = f"[presets.{json.dumps(name, ensure_ascii=False)}]"
            raise ServeError(f"{path}, {heading}: {error.message}") from None
        presets[preset.key] = preset
    return presets


def parse_preset(name: str, section: Mapping[str, Any], folder: Path) -> Preset:
    """Parse and validate a preset's section. A relative path starts from `folder`."""
    values = {}
    for key, value in section.items():
        setting = setting_name(key)
        if setting not in OPTIONS and isinstance(value, dict):
            raise ServeError(f"unknown setting `{key}`; a name that has a dot needs quotes")
        if setting != "model":
            require_preset_setting(setting)
        if setting in values:
            raise ServeError(f"`{setting}` is set twice")
        values[setting] = parse_value(setting, value, f"`{key}`")
    model = values.pop("model", "").strip()
    if not model:
        raise ServeError("`model` is required: a name that `mlxserve list` shows", field="model")
    if len(values.get("adapter", ())) > 1:
        raise ServeError("a preset has one `adapter` at the most")
    typed = {setting_name(key): value for key, value in section.items()}
    return Preset(preset_name(name), model, _anchored(values, folder), typed)


def check_one_model_settings(settings: Settings) -> None:
    """Refuse a setting that is given to a whole folder of models, and can suit only one."""
    for name, option in OPTIONS.items():
        if option.for_one_model and getattr(settings, name) and not settings.model:
            raise ServeError(
                f"{flag_name(name)} is for one model: add -m, or set it in that model's section"
            )


def check_api_key(config: Config) -> None:
    """Refuse a person's key that is also --api-key, and so would work after it is revoked."""
    api_key = config.settings().api_key
    for key in config.named_keys() or ():
        if api_key and key.digest == hash_secret(api_key.encode()):
            raise ServeError(f"{config.path}, [keys]: `{key.name}` has the secret of --api-key")


def _anchored(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Resolve relative paths against the settings file's folder.

    The file then means the same wherever the server is started.
    """

    def anchored(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(anchored(item) for item in value)
        return str(folder / Path(value).expanduser())

    paths = (name for name in values if OPTIONS[name].type.is_path)
    return values | {name: anchored(values[name]) for name in paths}


def setting_name(key: str) -> str:
    """The setting that a key of the file spells, in any case and with dashes or underscores."""
    return key.lower().replace("-", "_")


def _parse_table(table: dict[str, Any], where: str, per_model: bool) -> dict[str, Any]:
    values = {}
    for key, value in table.items():
        name = setting_name(key)
        if name not in OPTIONS:
            hint = ""
            near = difflib.get_close_matches(name, [*OPTIONS, "keys", "presets"], n=1)
            if per_model and isinstance(value, dict):
                hint = "; a model's name that has a dot needs quotes"
            elif near:
                hint = f"; did you mean `{near[0]}`?"
            raise ServeError(f"{where}: unknown setting `{key}`{hint}")
        if per_model and not OPTIONS[name].per_model:
            raise ServeError(f"{where}: `{key}` is for the whole server; put it above the sections")
        if name in values:
            raise ServeError(f"{where}: `{name}` is set twice")
        values[name] = parse_value(name, value, f"{where}: `{key}`")
    return values


def parse_value(name: str, value: Any, where: str) -> Any:
    """Parse one setting's value. `where` names its source in errors."""
    option = OPTIONS[name]
    if option.type is JSON_OBJECT and isinstance(value, dict):
        # A TOML table. Its dates have no JSON type, and become text.
        value = json.dumps(value, default=str)
    if option.type in (STOP_STRINGS, MESSAGES) and isinstance(value, list):
        value = json.dumps(value, default=str)
    items = [value]
    if option.repeatable:
        if isinstance(value, list):
            items = value
        # `$UNSET:/models` leaves an empty item, which would mean the current folder.
        items = [item for item in items if item != ""]
    try:
        if any(isinstance(item, list | dict) for item in items):
            raise ValueError("expected a single value")
        parsed = tuple(option.type.parse(str(item)) for item in items)
    except ValueError as error:
        if option.type is SECRET:
            raise ServeError(f"{where}: {error}") from None
        raise ServeError(f"{where}: {error}, not {value!r}") from None
    if name == "adapter":
        _check_adapter_names(parsed, where)
    return parsed if option.repeatable else parsed[0]


def _check_adapter_names(folders: tuple[str, ...], where: str) -> None:
    """Refuse folder names that would make MODEL:FOLDER ambiguous.

    Clashes are common, since mlx-lm names every adapter's folder `adapters` by default.
    """
    names = Counter(Path(folder).name.casefold() for folder in set(folders))
    if "latest" in names:
        raise ServeError(f"{where}: MODEL:latest means MODEL, so rename the folder `latest`")
    for name, count in names.items():
        if count > 1:
            raise ServeError(f"{where}: two folders are named {name!r}: rename one, or link to it")
