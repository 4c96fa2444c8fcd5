"""Turns a call's arguments, however they are written, into JSON as they arrive."""

import ast
import json
import re
import warnings
from typing import Any

import msgspec
from regex import escape

from mlxserve.core.request import Tool
from mlxserve.worker.generate.chat import schemas
from mlxserve.worker.generate.chat.formats import NAME, KeyValueSyntax
from mlxserve.worker.generate.chat.output.scanner import Emit, Scanner, Waiting

_RAW_QUOTE = '<|"|>'
_QUOTE = rf"[\"']|{escape(_RAW_QUOTE)}"
_HEX = "[0-9a-fA-F]"
# A lone surrogate does not count as an escape, because clients reject it.
_ESCAPE = (
    rf"\\([\"'\\/bfnrt]|u([0-9a-cA-CefEF]{_HEX}|[dD][0-7]){_HEX}{{2}}"
    rf"|u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_KEYWORDS = {"true": "true", "false": "false", "null": "null", "none": "null", "": "null"}
_MAX_DEPTH = 100


def read_literal(scanner: Scanner, emit: Emit, depth: int = 0) -> Waiting[None]:
    """Read one value, in JSON or Gemma's variant of it.

    Whatever mistakes the model makes, what is emitted is valid JSON.
    """
    yield from scanner.run(r"\s")
    if bracket := (yield from scanner.take(r"[{\[]")):
        if depth < _MAX_DEPTH:
            yield from _read_container(scanner, emit, bracket[0], depth + 1)
        else:
            emit("null")
    elif quote := (yield from scanner.take(_QUOTE)):
        yield from _read_string(scanner, emit, quote[0])
    else:
        word = (yield from scanner.run(r'[^,{}\[\]<"\n]')).strip()
        emit(word if _NUMBER.fullmatch(word) else _KEYWORDS.get(word.lower()) or _json(word))


def _read_container(scanner: Scanner, emit: Emit, bracket: str, depth: int) -> Waiting[None]:
    emit(bracket)
    separator = ""
    while True:
        yield from scanner.run(r"[\s,]")
        # Markup here means that the model left the bracket open.
        if (yield from scanner.take(r"[}\]]")) or not (yield from scanner.peek(f"[^<]|{_QUOTE}")):
            break
        emit(separator)
        separator = ", "
        if bracket == "{":
            if quote := (yield from scanner.take(_QUOTE)):
                yield from _read_string(scanner, emit, quote[0])
            else:
                emit(_json((yield from scanner.run(r'[^:,{}\[\]<"]')).strip()))
            yield from scanner.run(r"[\s:]")
            emit(": ")
        yield from read_literal(scanner, emit, depth)
    emit("}" if bracket == "{" else "]")


def _read_string(scanner: Scanner, emit: Emit, quote: str) -> Waiting[None]:
    patterns = [escape(quote)] if quote == _RAW_QUOTE else [quote, _ESCAPE]
    emit('"')
    while True:
        pattern = yield from scanner.until(quote[0] + "\\", patterns, _escaping(emit))
        match = yield from scanner.take(pattern)
        if match is None or pattern != _ESCAPE:
            break
        emit("'" if match[1] == "'" else match[0])
    emit('"')


def read_pairs(
    scanner: Scanner, emit: Emit, pairs: KeyValueSyntax, tool: Tool | None, guided: bool
) -> Waiting[None]:
    """Read key-value arguments, and emit them as a JSON object.

    Such values have no quotes, so only the schema can tell the string 12 from the number.
    """
    schema = schemas.arguments(tool.parameters) if tool else {}
    ends = [pairs.closing]
    if pairs.unclosed and not guided:
        keys = "|".join(map(escape, schemas.properties(schema))) or "(?!)"
        ends.append(pairs.unclosed.replace(NAME, f"({keys})"))
    emit("{")
    separator = ""
    while opening := (yield from scanner.take(pairs.opening)):
        key = opening["key"].strip()
        emit(f"{separator}{_json(key)}: ")
        separator = ", "
        value_schema = schemas.properties(schema).get(key)
        allowed = schemas.types(value_schema, schema)
        if guided and not schemas.raw_text(value_schema, schema, bool(tool and tool.strict)):
            yield from read_literal(scanner, emit)
            yield from scanner.run(r"[\s]")
        elif "null" in allowed and (yield from scanner.take(f"(null|None){pairs.closing}")):
            emit("null")
            continue
        elif allowed - {"null"} == {"string"}:
            emit('"')
            yield from scanner.until("\n<", ends, _escaping(emit))
            emit('"')
        else:
            pieces: list[str] = []
            yield from scanner.until("\n<", ends, pieces.append)
            emit(_json(_coerce("".join(pieces), allowed)))
        yield from scanner.take(pairs.closing)
    emit("}")


def _coerce(text: str, allowed: set[str]) -> Any:
    """Parse an unquoted value, or leave it a string if its schema's types call for that."""
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        try:
            # Some templates print values as Python does, and their models have learnt to.
            with warnings.catch_warnings(action="ignore"):
                value = msgspec.json.decode(msgspec.json.encode(ast.literal_eval(text.strip())))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return text
    kind = schemas.type_of(value)
    return text if kind == "string" or ("string" in allowed and kind not in allowed) else value


def _escaping(emit: Emit) -> Emit:
    return lambda text: emit(_json(text)[1:-1])


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
