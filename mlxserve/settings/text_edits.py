"""Edits of the settings file's text that keep its comments and layout. `writer.py` checks each.

tomlkit takes several times as long as tomllib to parse a file, so an edit has it do that only once.
"""

import contextlib
import json
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tomlkit
from tomlkit import TOMLDocument
from tomlkit.exceptions import ConvertError
from tomlkit.items import AoT, Comment, InlineTable, Item, Table, Trivia, Whitespace

from mlxserve.settings.declared import OPTIONS
from mlxserve.settings.presets import preset_key
from mlxserve.settings.sources import parse_value, setting_name
from mlxserve.settings.types import MESSAGES

# The start of a heading or a dotted key that belongs to a preset, up to the end of its name.
_PRESET_PATH = re.compile(
    r"""^(?P<before>[ \t\[]*presets[ \t]*\.[ \t]*)(?P<name>[\w-]+|"(?:[^"\\\n]|\\.)*"|'.*?')""",
    re.MULTILINE,
)


def with_settings(text: str, table: str, names: list[str], changes: Mapping[str, Any]) -> str:
    """Make the changes to these names' sections of `models` or `presets`. None removes one."""
    document = tomlkit.parse(text)
    items = {name: _item(name, value) for name, value in changes.items() if value is not None}
    headings = _headings(document, table, names)
    if items and not headings:
        if not isinstance(document.get(table), InlineTable):
            return _with_section(text, f"{table}.{_quoted(names[0])}", items)
        document[table][names[0]] = tomlkit.inline_table()
        headings = names[:1]
    for name, item in items.items():
        section = document[table][headings[-1]]
        _set(section, _key(section, name) or name, item)
    for name in changes.keys() - items.keys():
        for heading in headings:
            section = document[table][heading]
            if key := _key(section, name):
                _remove(section, key)
    return document.as_string()


def with_key(text: str, name: str, secret: str) -> str:
    """Add or replace a person's line in [keys]."""
    document = tomlkit.parse(text)
    if "keys" not in document:
        return _with_section(text, "keys", {name: tomlkit.item(secret)})
    _set(document["keys"], name, tomlkit.item(secret))
    return document.as_string()


def without_key(text: str, name: str) -> str:
    """Remove a person's line from [keys], and keep the table."""
    document: Any = tomlkit.parse(text)
    _remove(document["keys"], name)
    edited: str = document.as_string()
    # A table of dotted keys goes with its last line.
    if not document["keys"] and "keys" not in tomllib.loads(edited):
        return _with_section(edited, "keys", {})
    return edited


def with_preset_renamed(text: str, name: str, new_name: str) -> str:
    """Change a preset's name wherever a line starts with it, so that its section stays in place."""

    def renamed(found: re.Match[str]) -> str:
        if _is_name(found["name"], name):
            return found["before"] + _quoted(new_name)
        return found[0]

    return _PRESET_PATH.sub(renamed, text)


def without_preset(text: str, name: str) -> str:
    """Remove a preset's settings and its heading, and keep its comments."""
    document: Any = tomlkit.parse(text)
    (heading,) = _headings(document, "presets", [name])
    section = document["presets"][heading]
    if isinstance(section, InlineTable):
        _remove(document["presets"], heading)
    else:
        for key in list(section):
            _remove(section, key)
    edited = _without_heading(document.as_string(), name).rstrip()
    # A server takes an empty file for a save that failed.
    return (edited or "# The settings of mlxserve.") + "\n"


def _without_heading(text: str, preset: str) -> str:
    """Remove it from the text, since tomlkit would delete the section's comments with it."""
    for found in _PRESET_PATH.finditer(text):
        if "[" in found["before"] and _is_name(found["name"], preset):
            above = text[: found.start()]
            below = text[found.end() :].lstrip(" \t]").removeprefix("\n")
            # Or each deletion would leave one more blank line.
            if not above or above.endswith("\n\n"):
                below = below.lstrip("\n")
            return above + below
    return text


def _is_name(key: str, preset: str) -> bool:
    """Whether a TOML key, bare or quoted, spells this preset's name."""
    with contextlib.suppress(tomllib.TOMLDecodeError):
        (name,) = tomllib.loads(f"{key} = 0")
        return preset_key(name) == preset_key(preset)
    return False


def _headings(document: TOMLDocument, table: str, names: list[str]) -> list[str]:
    """How the file spells those of these names that have a section, in their order."""
    fold: Callable[[str], str] = preset_key if table == "presets" else str.casefold
    spelled = {fold(heading): heading for heading in document.get(table, {})}
    return [spelled[name] for name in map(fold, names) if name in spelled]


def _with_section(text: str, heading: str, items: Mapping[str, Item]) -> str:
    """Append a section as text, since tomlkit would put it beside dotted keys, above the others."""
    lines = [f"{tomlkit.key(key).as_string()} = {item.as_string()}" for key, item in items.items()]
    above = text.rstrip("\n")
    if above:
        above += "\n\n"
    return above + "\n".join([f"[{heading}]", *lines, ""])


def _key(section: Mapping[str, Any], name: str) -> str | None:
    """A setting's key as this section spells it."""
    return next((key for key in section if setting_name(key) == name), None)


def _lines(section: Any) -> list[Any]:
    """tomlkit's own list of a section's (key, item) pairs, comments too. An inline one has none."""
    return section.value.body if isinstance(section, Table) else []


def _set(section: Any, key: str, item: Item) -> None:
    if isinstance(section.get(key), Table | AoT):
        # It has headings of its own, and tomlkit would drop the comments under them.
        _remove(section, key)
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
    """Remove a key's lines. Their comments stay."""
    body = _lines(section)
    lines = [(index, item) for index, (found, item) in enumerate(body) if found == key]
    del section[key]
    for index, item in lines:
        if comments := "\n".join(_comments(item)):
            body[index] = None, Comment(Trivia(item.trivia.indent, comment=comments))


def _comments(item: Item) -> Iterator[str]:
    """The comment at the end of a line, or all those of a table."""
    if isinstance(item, Whitespace):
        return
    if item.trivia.comment:
        yield item.trivia.comment
    inner = item.body if isinstance(item, AoT) else [line for _, line in _lines(item)]
    for line in inner:
        yield from _comments(line)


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
    elif isinstance(parsed, tuple) and len(parsed) == 1:
        value = parsed[0]
    elif OPTIONS[name].type is MESSAGES:
        lines = [
            f"  {{ role = {_quoted(turn['role'])}, content = {_quoted(turn['content'])} }},"
            for turn in parsed
        ]
        return tomlkit.array("\n".join(["[", *lines, "]"]))
    elif isinstance(parsed, list | tuple):
        return tomlkit.array(f"[{', '.join(map(_quoted, parsed))}]")
    elif isinstance(parsed, int | float) and not OPTIONS[name].type.has_unit:
        return tomlkit.item(parsed)
    return tomlkit.value(_quoted(str(value)))


def _quoted(text: str) -> str:
    """A TOML string. JSON's escapes are those of TOML 1.0, where tomlkit's are those of 1.1."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
