"""Writes a model's settings into the settings file, and keeps the rest of it as it was typed."""

import contextlib
import errno
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit import TOMLDocument
from tomlkit.exceptions import ConvertError, TOMLKitError
from tomlkit.items import Comment, InlineTable, Item, Table, Trivia, Whitespace

from mlxserve.protocol.errors import ServeError
from mlxserve.settings.declared import OPTIONS
from mlxserve.settings.sources import (
    BYTE_ORDER_MARK,
    parse_file,
    parse_value,
    read_file,
    setting_name,
)
from mlxserve.system.files import PRIVATE, atomic_write


def write_model_settings(path: Path, names: list[str], changes: Mapping[str, Any]) -> None:
    """Set these values in the section of the model with these names. None removes a setting.

    The file is written whole or not at all, and only if it reads back as was meant.
    """
    text = read_file(path) if path.exists() else ""
    expected = parse_file(text, path, {})
    sections = [name for name in map(str.casefold, names) if name in expected.sections]
    # Of a model's sections, the last one wins.
    target = sections[-1] if sections else names[0].casefold()
    for name, value in changes.items():
        if value is None:
            for section in sections:
                expected.sections[section].pop(name, None)
        else:
            expected.sections.setdefault(target, {})[name] = parse_value(name, value, f"`{name}`")
    try:
        edited = _edited(text, names, changes)
        is_as_meant = parse_file(edited, path, {}) == expected
    except (TOMLKitError, ServeError):
        is_as_meant = False
    if not is_as_meant:
        raise ServeError(f"{path} is laid out in a way that cannot be changed safely: edit it")
    if edited != text:
        _replace(path, edited)


def _edited(text: str, names: list[str], changes: Mapping[str, Any]) -> str:
    """The file's text with the changes, and with its byte order mark and line endings kept."""
    mark = BYTE_ORDER_MARK if text.startswith(BYTE_ORDER_MARK) else ""
    newline = "\r\n" if "\r\n" in text else "\n"
    document = tomlkit.parse(text.removeprefix(mark).replace("\r\n", "\n"))
    values = {name: value for name, value in changes.items() if value is not None}
    if values and not _sections(document, names):
        document = _with_section(document, names[0])
    for name, value in values.items():
        _set(_sections(document, names)[-1], name, _item(name, value))
    for name in changes.keys() - values.keys():
        for section in _sections(document, names):
            _remove(section, name)
    return mark + document.as_string().replace("\n", newline)


def _sections(document: TOMLDocument, names: list[str]) -> list[Any]:
    """A model's sections, in the order in which they override one another."""
    models = document.get("models", {})
    keys = {key.casefold(): key for key in models}
    return [models[keys[name]] for name in map(str.casefold, names) if name in keys]


def _with_section(document: TOMLDocument, name: str) -> TOMLDocument:
    models = document.get("models")
    if isinstance(models, InlineTable):
        models[name] = tomlkit.inline_table()
        return document
    # As text, since tomlkit would put it beside dotted `models` keys, above the server's settings.
    above = document.as_string().rstrip("\n")
    if above:
        above += "\n\n"
    return tomlkit.parse(f"{above}[models.{_quoted(name)}]\n")


def _key(section: Mapping[str, Any], name: str) -> str | None:
    """A setting's key as this section spells it."""
    return next((key for key in section if setting_name(key) == name), None)


def _lines(section: Any) -> list[Any]:
    """tomlkit's own list of a section's (key, item) pairs, comments too. An inline one has none."""
    return section.value.body if isinstance(section, Table) else []


def _set(section: Any, name: str, item: Item) -> None:
    key = _key(section, name)
    if key:
        section[key] = item
    else:
        with _closing_comments_aside(section):
            section[name] = item


@contextlib.contextmanager
def _closing_comments_aside(section: Any) -> Iterator[None]:
    """Keep the comments at a section's end below what is added. They describe the next section."""
    body = _lines(section)
    closing = []
    while body and isinstance(body[-1][1], Comment | Whitespace):
        closing.append(body.pop())
    yield
    body.extend(reversed(closing))


def _remove(section: Any, name: str) -> None:
    """Remove a setting. A comment at the end of its line stays."""
    key = _key(section, name)
    if key is None:
        return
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
        real.parent.mkdir(parents=True, exist_ok=True)
        # A new file is private, since it may come to hold the API key.
        with atomic_write(real, mode=PRIVATE, keep_mode=True, sync=True) as file:
            file.write(text.encode())
    except OSError as error:
        raise ServeError(f"cannot write the settings file {path}: {error.strerror}") from None
