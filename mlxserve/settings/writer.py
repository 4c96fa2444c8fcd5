"""Writes settings, presets and keys into the settings file, and keeps the rest as it was typed."""

import contextlib
import errno
import json
import os
import tomllib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import tomlkit
from tomlkit import TOMLDocument
from tomlkit.exceptions import ConvertError, TOMLKitError
from tomlkit.items import Comment, InlineTable, Item, Table, Trivia, Whitespace

from mlxserve.protocol.errors import Fault, ServeError, field_error
from mlxserve.settings.declared import OPTIONS
from mlxserve.settings.keys import check_name, parse_keys
from mlxserve.settings.presets import preset_key
from mlxserve.settings.sources import (
    BYTE_ORDER_MARK,
    Config,
    parse_file,
    parse_preset,
    parse_value,
    read_file,
    setting_name,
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
        _save(
            path,
            text,
            lambda document: _with_settings(document, "models", names, changes),
            expected,
        )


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
        else:
            (keys[name],) = parse_keys({name: secret}, str(path))
        expected = replace(config, keys=tuple(keys.values()))
        _save(path, text, lambda document: _with_key(document, name, secret), expected)


def write_preset(path: Path, name: str, changes: Mapping[str, Any], mode: PresetWrite) -> None:
    """Set these values in a preset's section, `model` among them. None removes a setting."""
    with _editing(path) as text:
        expected = parse_file(text, path, {})
        old = expected.presets.get(preset_key(name))
        if old and mode == "create":
            raise field_error("name", f"is taken by the preset {old.name}")
        if not old and mode == "edit":
            raise _no_preset(name)
        values: dict[str, Any] = {}
        if old:
            name, values = old.name, old.section()
        if mode == "replace":
            changes = dict.fromkeys(values) | dict(changes)
        section = {
            key: value for key, value in (values | dict(changes)).items() if value is not None
        }
        preset = parse_preset(name, section, path.parent)
        expected.presets[preset.key] = preset
        _save(
            path,
            text,
            lambda document: _with_settings(document, "presets", [name], changes),
            expected,
        )


def delete_preset(path: Path, name: str) -> None:
    """Remove a preset's section. Its comments stay, since they may be about the next one."""
    with _editing(path) as text:
        expected = parse_file(text, path, {})
        if not expected.presets.pop(preset_key(name), None):
            raise _no_preset(name)
        _save(path, text, lambda document: _without_preset(document, name), expected)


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
        yield read_file(path) if path.exists() else ""


def _save(
    path: Path, text: str, edit: Callable[[TOMLDocument], TOMLDocument], expected: Config
) -> None:
    """Edit the file's text, and keep its byte order mark and line endings.

    The file is written whole or not at all, and only if it reads back as `expected`.
    """
    mark = BYTE_ORDER_MARK if text.startswith(BYTE_ORDER_MARK) else ""
    newline = "\r\n" if "\r\n" in text else "\n"
    try:
        document = edit(tomlkit.parse(text.removeprefix(mark).replace("\r\n", "\n")))
        edited = mark + document.as_string().replace("\n", newline)
        is_as_meant = parse_file(edited, path, {}) == expected
    except (TOMLKitError, ServeError):
        is_as_meant = False
    if not is_as_meant:
        raise ServeError(f"{path} is laid out in a way that cannot be changed safely: edit it")
    if edited != text:
        _replace(path, edited)


def _with_settings(
    document: TOMLDocument, table: str, names: list[str], changes: Mapping[str, Any]
) -> TOMLDocument:
    """The document with the changes made to these names' sections of `models` or `presets`."""
    values = {name: value for name, value in changes.items() if value is not None}
    if values and not _sections(document, table, names):
        document = _with_section(document, table, names[0])
    for name, value in values.items():
        section = _sections(document, table, names)[-1]
        _set(section, _key(section, name) or name, _item(name, value))
    for name in changes.keys() - values.keys():
        for section in _sections(document, table, names):
            if key := _key(section, name):
                _remove(section, key)
    return document


def _with_key(document: TOMLDocument, name: str, secret: str | None) -> TOMLDocument:
    if secret is None:
        _remove(document["keys"], name)
    # Read again, since a table of dotted keys goes with its last line.
    if "keys" not in tomlkit.parse(document.as_string()):
        document = _with_heading(document, "keys")
    if secret is not None:
        _set(document["keys"], name, tomlkit.item(secret))
    return document


def _without_preset(document: TOMLDocument, name: str) -> TOMLDocument:
    (heading,) = _headings(document, "presets", [name])
    section = document["presets"][heading]
    for key in list(section):
        _remove(section, key)
    # As text, since tomlkit would delete the section's comments with it.
    lines = document.as_string().split("\n")
    text = "\n".join(line for line in lines if not _is_heading(line, heading))
    # A server takes an empty file for a save that failed.
    document = tomlkit.parse((text.rstrip() or "# The settings of mlxserve.") + "\n")
    document.get("presets", {}).pop(heading, None)
    return document


def _is_heading(line: str, preset: str) -> bool:
    if line.lstrip().startswith("["):
        with contextlib.suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(line) == {"presets": {preset: {}}}
    return False


def _headings(document: TOMLDocument, table: str, names: list[str]) -> list[str]:
    """How the file spells those of these names that have a section."""
    fold: Callable[[str], str] = preset_key if table == "presets" else str.casefold
    spelled = {fold(heading): heading for heading in document.get(table, {})}
    return [spelled[name] for name in map(fold, names) if name in spelled]


def _sections(document: TOMLDocument, table: str, names: list[str]) -> list[Any]:
    """The sections with these names, in the order in which they override one another."""
    return [document[table][heading] for heading in _headings(document, table, names)]


def _with_section(document: TOMLDocument, table: str, name: str) -> TOMLDocument:
    sections = document.get(table)
    if isinstance(sections, InlineTable):
        sections[name] = tomlkit.inline_table()
        return document
    return _with_heading(document, f"{table}.{_quoted(name)}")


def _with_heading(document: TOMLDocument, heading: str) -> TOMLDocument:
    # As text, since tomlkit would put it beside dotted keys, above the server's settings.
    above = document.as_string().rstrip("\n")
    if above:
        above += "\n\n"
    return tomlkit.parse(f"{above}[{heading}]\n")


def _key(section: Mapping[str, Any], name: str) -> str | None:
    """A setting's key as this section spells it."""
    return next((key for key in section if setting_name(key) == name), None)


def _lines(section: Any) -> list[Any]:
    """tomlkit's own list of a section's (key, item) pairs, comments too. An inline one has none."""
    return section.value.body if isinstance(section, Table) else []


def _set(section: Any, key: str, item: Item) -> None:
    if key in section:
        section[key] = item
    else:
        with _closing_comments_aside(section):
            section[key] = item


@contextlib.contextmanager
def _closing_comments_aside(section: Any) -> Iterator[None]:
    """Keep the comments at a section's end below what is added. They describe the next section."""
    body = _lines(section)
    closing = []
    while body and isinstance(body[-1][1], Comment | Whitespace):
        closing.append(body.pop())
    yield
    body.extend(reversed(closing))


def _remove(section: Any, key: str) -> None:
    """Remove a key's line. A comment at the end of it stays."""
    body = _lines(section)
    lines = [(index, item.trivia) for index, (found, item) in enumerate(body) if found == key]
    del section[key]
    for index, trivia in lines:
        if trivia.comment:
            body[index] = None, Comment(Trivia(trivia.indent, comment=trivia.comment))


def _item(name: str, value: Any) -> Item:
    """A value as one would type it. A form sends numbers as text, and sizes keep their unit."""
    parsed = parse_value(name, value, name)
    if isinstance(parsed, dict):
        # JSON's null has no TOML form, so an object that holds one is written as text.
        with contextlib.suppress(ConvertError):
            table = tomlkit.inline_table()
            table.update(parsed)
            return table
        value = json.dumps(parsed, ensure_ascii=False)
    elif isinstance(parsed, list):
        return tomlkit.array(f"[{', '.join(map(_quoted, parsed))}]")
    elif isinstance(parsed, int | float) and not OPTIONS[name].type.has_unit:
        return tomlkit.item(parsed)
    return tomlkit.value(_quoted(str(value)))


def _quoted(text: str) -> str:
    """A TOML string. JSON's escapes are those of TOML 1.0, where tomlkit's are those of 1.1."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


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
