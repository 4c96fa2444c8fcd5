"""A preset: another name for a model, with its own defaults for requests."""

import difflib
from dataclasses import dataclass, field
from typing import Any

from mlxserve.protocol.errors import ServeError, field_error
from mlxserve.settings.declared import OPTIONS
from mlxserve.settings.options import Affects, Edit

# What the front applies to each request, so that presets can share their model's worker.
PRESET_SETTINGS = [
    name
    for name, option in OPTIONS.items()
    if option.per_model and option.edit is Edit.NOTHING and option.affects is Affects.ANSWERS
]
_MAX_NAME_LENGTH = 200


@dataclass(frozen=True)
class Preset:
    """One [presets.NAME] section of the settings file."""

    name: str
    model: str
    # Parsed values of PRESET_SETTINGS.
    values: dict[str, Any] = field(default_factory=dict)
    # Its section as the file has it, so that a copy keeps a path relative.
    typed: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def key(self) -> str:
        return preset_key(self.name)


def preset_key(name: str) -> str:
    """What is the same in every spelling of a preset's name."""
    return name.casefold().removesuffix(":latest")


def preset_name(typed: str, where: str = "name") -> str:
    """A new preset's name, without the tag that Ollama's clients add. Raises if it cannot be one.

    `where` is the field that it came from.
    """
    name = typed
    while name.lower().endswith(":latest"):
        name = name[: -len(":latest")]
    if not name.strip():
        raise field_error(where, "is empty")
    if len(name) > _MAX_NAME_LENGTH:
        raise field_error(where, f"has over {_MAX_NAME_LENGTH} characters")
    if not name.isprintable() or name != name.strip():
        raise field_error(where, "has a control character, or a space at one end")
    # A command would take it for a folder or a flag.
    if name.startswith((".", "/", "~", "-")):
        raise field_error(where, f"cannot start with {name[0]!r}")
    return name


def require_preset_setting(name: str) -> None:
    """Raise unless a preset can have this setting."""
    if name in PRESET_SETTINGS:
        return
    if name not in OPTIONS:
        near = difflib.get_close_matches(name[:100], ["model", *PRESET_SETTINGS], n=1)
        hint = f"; did you mean `{near[0]}`?" if near else ""
        raise ServeError(f"unknown setting `{name[:100]}`{hint}")
    if OPTIONS[name].per_model:
        cause = "belongs to the model's worker, which its presets share: set it for the model"
    else:
        cause = "is for the whole server: in the file, put it above the sections"
    raise ServeError(f"`{name}` {cause}", field=name)
