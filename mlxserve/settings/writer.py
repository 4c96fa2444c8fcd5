"""Writes settings, presets and keys into the settings file, and keeps the rest as it was typed."""

import contextlib
import errno
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from tomlkit.exceptions import TOMLKitError

from mlxserve.protocol.errors import Fault, ServeError, field_error
from mlxserve.settings.keys import check_name, parse_keys
from mlxserve.settings.presets import preset_key
from mlxserve.settings.sources import (
    BYTE_ORDER_MARK,
    Config,
    parse_file,
    parse_preset,
    parse_value,
    read_file,
)
from mlxserve.settings.text_edits import (
    with_key,
    with_preset_renamed,
    with_settings,
    without_key,
    without_preset,
)
from mlxserve.system.files import PRIVATE, atomic_write, locked

# What becomes of a preset that has the name already: an error, it is edited, or it starts afresh.
PresetWrite = Literal["create", "edit", "replace"]


def write_model_settings(path: Path, names: list[str], changes: Mapping[str, Any]) -> None:
    """Set these values in the section of the model with these names. None removes a setting."""
    with _editing(path) as text:
        expected = parse_file(text, path, {})
        sections = [name for name in map(str.casefold, names) if name in expected.sections]
        # Of a model's sections, the last one wins.
        target = sections[-1] if sections else names[0].casefold()
        for name, value in changes.items():
            if value is None:
                for section in sections:
                    expected.sections[section].pop(name, None)
            else:
                parsed = parse_value(name, value, f"`{name}`")
                expected.sections.setdefault(target, {})[name] = parsed
        _save(path, text, lambda old: with_settings(old, "models", names, changes), expected)


def write_key(path: Path, name: str, secret: str | None, exists: bool) -> None:
    """Set a person's line in [keys], or remove it for None. `exists` says if they must have one.

    The table stays when its last key goes, so that requests still need a key.
    """
    check_name(name)
    with _editing(path) as text:
        config = parse_file(text, path, {})
        keys = {key.name: key for key in config.keys or ()}
        found = next((other for other in keys if other.casefold() == name.casefold()), None)
        if exists and not found:
            raise ServeError(f"{path} has no key of that name: see `mlxserve keys list`")
        if found and not exists:
            raise ServeError(f"{found} has a key already: `mlxserve keys rotate` replaces it")
        name = found or name
        if secret is None:
            del keys[name]
            edit = functools.partial(without_key, name=name)
        else:
            (keys[name],) = parse_keys({name: secret}, str(path))
            edit = functools.partial(with_key, name=name, secret=secret)
        _save(path, text, edit, replace(config, keys=tuple(keys.values())))


def write_preset(
    path: Path,
    name: str,
    changes: Mapping[str, Any],
    mode: PresetWrite,
    new_name: str | None = None,
) -> None:
    """Set these values in a preset's section, `model` among them. None removes a setting."""
    with _editing(path) as text:
        expected = parse_file(text, path, {})
        old = expected.presets.pop(preset_key(name), None)
        if not old and mode == "edit":
            raise _no_preset(name)
        taken = old if mode == "create" else expected.presets.get(preset_key(new_name or name))
        if taken:
            raise field_error("name", f"is taken by the preset {taken.name}")
        values: dict[str, Any] = {}
        if old:
            name, values = old.name, old.typed
        if mode == "replace":
            changes = dict.fromkeys(values) | dict(changes)
        section = {
            key: value for key, value in (values | dict(changes)).items() if value is not None
        }
        preset = parse_preset(new_name or name, section, path.parent)
        expected.presets[preset.key] = preset

        def edit(text: str) -> str:
            edited = with_settings(text, "presets", [name], changes)
            return with_preset_renamed(edited, name, new_name) if new_name else edited

        _save(path, text, edit, expected)


def delete_preset(path: Path, name: str) -> None:
    """Remove a preset's section. Its comments stay, since they may be about the next one."""
    with _editing(path) as text:
        expected = parse_file(text, path, {})
        if not expected.presets.pop(preset_key(name), None):
            raise _no_preset(name)
        _save(path, text, lambda old: without_preset(old, name), expected)


def _no_preset(name: str) -> ServeError:
    return ServeError(f"the settings file has no preset {name[:200]!r}", Fault.MODEL_NOT_FOUND)


@contextlib.contextmanager
def _editing(path: Path) -> Iterator[str]:
    """Yield the file's text, under a lock. An edit that raced another could undo a revocation."""
    folder = path.resolve().parent
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder, if_held=lambda: None))
        except OSError as error:
            raise _cannot_write(path, error) from None
        yield _current_text(path)


def _current_text(path: Path) -> str:
    return read_file(path) if path.exists() else ""


def _save(path: Path, text: str, edit: Callable[[str], str], expected: Config) -> None:
    """Edit the file's text, and keep its byte order mark and line endings.

    The file is written whole or not at all, and only if it reads back as `expected`.
    """
    mark = BYTE_ORDER_MARK if text.startswith(BYTE_ORDER_MARK) else ""
    newline = "\r\n" if "\r\n" in text else "\n"
    try:
        edited = edit(text.removeprefix(mark).replace("\r\n", "\n"))
        edited = mark + edited.replace("\n", newline)
        is_as_meant = parse_file(edited, path, {}) == expected
    except (TOMLKitError, ServeError):
        is_as_meant = False
    if not is_as_meant:
        raise ServeError(f"{path} is laid out in a way that cannot be changed safely: edit it")
    # An editor does not take our lock.
    if _current_text(path) != text:
        raise ServeError(
            f"another program has just saved {path}, so nothing was written: try again"
        )
    if edited != text:
        _replace(path, edited)


def _replace(path: Path, text: str) -> None:
    """Replace a file's text in one step. It keeps its permissions, and a link to it stays one."""
    real = path.resolve()
    try:
        if real.exists() and not (real.is_file() and os.access(real, os.W_OK)):
            raise OSError(errno.EACCES, "it is read-only")
        # A new file is private, since it may come to hold the API key.
        with atomic_write(real, mode=PRIVATE, keep_mode=True, sync=True) as file:
            file.write(text.encode())
    except OSError as error:
        raise _cannot_write(path, error) from None


def _cannot_write(path: Path, error: OSError) -> ServeError:
    return ServeError(f"cannot write the settings file {path}: {error.strerror}")
