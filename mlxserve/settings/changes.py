"""Compares the settings before and after an edit of the file: what it costs, and what it risks."""

from dataclasses import replace
from typing import Any

from mlxserve.protocol.capabilities import TaskName
from mlxserve.settings.declared import OPTIONS, Settings
from mlxserve.settings.options import Edit
from mlxserve.settings.sources import Config

_TRUST = "trust_remote_code"


def changed(old: Settings, new: Settings) -> list[str]:
    """The names of the settings that differ."""
    return [name for name in OPTIONS if getattr(old, name) != getattr(new, name)]


def is_fixed_at_start(name: str) -> bool:
    """Whether an edit of this setting has to wait for a restart."""
    return OPTIONS[name].edit is Edit.RESTART


def needs_reload(old: Settings, new: Settings, task: TaskName) -> bool:
    """Whether a worker that was started with the old settings cannot serve with the new."""
    options = [OPTIONS[name] for name in changed(old, new)]
    return any(option.edit is Edit.RELOAD and task in option.tasks for option in options)


def without_loosening(old: Config, new: Config, held: list[str]) -> tuple[Config, list[str]]:
    """Undo whatever in an edit would open the server up without saying so.

    A line can be lost by accident: to a failed save, a stray keystroke or a template's unset
    variable. Most settings are strictest when they are absent, and these are the exceptions.

    Returns the edited config, and the names of the settings that keep their old value. `held` is
    those names from the edit before, whose cause may still be in the file.
    """
    kept: dict[str, Any] = {}
    # With no folder, the default ones are served, and they may hold other models.
    for name in ("api_key", "models_dir"):
        if old.file.get(name) and not new.file.get(name):
            kept[name] = old.file[name]
    # Prompts would be written where they were not wanted.
    if "cache_dir" in old.file and "cache_dir" not in new.file:
        kept["cache_dir"] = old.file["cache_dir"]
    if old.file.get("disk_cache_size") == 0 and "disk_cache_size" not in new.file:
        kept["disk_cache_size"] = 0
    # The lines of a section that has lost its heading belong to whatever is above them.
    removed = old.sections.keys() - new.sections.keys()
    may_have_moved = _TRUST in held or any(old.sections[section].get(_TRUST) for section in removed)
    if may_have_moved and new.file.get(_TRUST) and not old.file.get(_TRUST):
        kept[_TRUST] = False

    sections = dict(new.sections)
    trusts_all = (new.file | kept).get(_TRUST, False)
    distrusted = _sections_to_distrust(old, new, trusts_all, may_have_moved)
    for section in distrusted:
        sections[section] = sections.get(section, {}) | {_TRUST: False}
    names = set(kept)
    if distrusted:
        names.add(_TRUST)
    # The keys of a table that is gone are revoked, and requests still need one.
    keys = new.keys
    if keys is None and old.keys is not None:
        keys = ()
        names.add("keys")
    edited = replace(new, file=new.file | kept, sections=sections, keys=keys)
    return edited, sorted(names - new.given.keys())


def _sections_to_distrust(
    old: Config, new: Config, trusts_all: bool, may_have_moved: bool
) -> list[str]:
    """The sections that have lost their exception to trust, or got another section's trust."""
    found = []
    for section, before in old.sections.items():
        trust = new.sections.get(section, {}).get(_TRUST)
        lost_exception = trusts_all and before.get(_TRUST) is False and trust is None
        got_anothers = may_have_moved and trust and not before.get(_TRUST)
        if lost_exception or got_anothers:
            found.append(section)
    return found
