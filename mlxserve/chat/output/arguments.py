"""Turns a call's arguments, however they are written, into JSON as they arrive."""

import ast
import json
import re
import warnings
from typing import Any

import msgspec
from regex import escape

from mlxserve.chat import schemas
from mlxserve.chat.formats import NAME, Format
from mlxserve.chat.output.examples import Examples, read_raw_text
from mlxserve.chat.output.scanner import Emit, Match, Scanner, Waiting
from mlxserve.protocol.request import Tool

_GEMMA_QUOTE = '<|"|>'
_HEX = "[0-9a-fA-F]"
# A lone surrogate does not count as an escape, because clients reject it.
_ESCAPE = (
    rf"\\([\"'\\/bfnrt]|u([0-9a-cA-CefEF]{_HEX}|[dD][0-7]){_HEX}{{2}}"
    rf"|u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_KEYWORDS = {"true": "true", "false": "false", "null": "null", "none": "null", "": "null"}
_MAX_DEPTH = 100


def read_literal(
    scanner: Scanner,
    emit: Emit,
    examples: Examples | None,
    raw_quote: str = _GEMMA_QUOTE,
    depth: int = 0,
) -> Waiting[None]:
    """Read one value, in JSON, Python, or Gemma's variant, which has `raw_quote` around strings.

    Whatever mistakes the model makes, what is emitted is valid JSON.
    """
    yield from scanner.run(r"\s")
    bracket = yield from scanner.take(r"[{\[(]")
    if bracket:
        if depth < _MAX_DEPTH:
            yield from _read_container(scanner, emit, bracket[0], examples, raw_quote, depth + 1)
        else:
            emit("null")
        return
    quote = yield from scanner.take(_quotes(raw_quote))
    if quote:
        yield from _read_string(scanner, emit, quote[0], examples)
        return
    word = yield from scanner.run(r'[^,{}\[\])<"\n]')
    emit(_word_as_json(word.strip()))


def _word_as_json(word: str) -> str:
    """An unquoted word as a number or a keyword, or else as a string."""
    if _NUMBER.fullmatch(word):
        return word
    return _KEYWORDS.get(word.lower()) or _json(word)


def _quotes(raw_quote: str) -> str:
    return rf"[\"']|{escape(raw_quote)}"


def _read_container(
    scanner: Scanner,
    emit: Emit,
    bracket: str,
    examples: Examples | None,
    raw_quote: str,
    depth: int,
) -> Waiting[None]:
    is_object = bracket == "{"
    opener, closer = "{}" if is_object else "[]"
    quotes = _quotes(raw_quote)
    emit(opener)
    separator = ""
    while True:
        yield from scanner.run(r"[\s,]")
        if (yield from scanner.take(r"[}\])]")):
            break
        if not (yield from scanner.peek(f"[^<]|{quotes}")):
            # Markup here means that the model left the bracket open.
            break
        emit(separator)
        separator = ", "
        if is_object:
            yield from _read_key(scanner, emit, quotes)
        yield from read_literal(scanner, emit, examples, raw_quote, depth)
    emit(closer)


def _read_key(scanner: Scanner, emit: Emit, quotes: str) -> Waiting[None]:
    """Read an object's key, with or without quotes, and its colon."""
    quote = yield from scanner.take(quotes)
    if quote:
        yield from _read_string(scanner, emit, quote[0], None)
    else:
        key = yield from scanner.run(r'[^:,{}\[\]<"]')
        emit(_json(key.strip()))
    yield from scanner.run(r"[\s:]")
    emit(": ")


def _read_string(
    scanner: Scanner, emit: Emit, quote: str, examples: Examples | None
) -> Waiting[None]:
    patterns = [escape(quote)]
    if quote in "\"'":
        is_tripled = yield from scanner.take(quote * 2)
        closer = quote * 3 if is_tripled else quote
        patterns = [closer, _ESCAPE]
        # An example's own quotes are escaped here.
        examples = None
    emit('"')
    while True:
        starts = quote[0] + "\\"
        pattern = yield from read_raw_text(scanner, _escaping(emit), starts, patterns, examples)
        match = yield from scanner.take(pattern)
        if match is None or pattern != _ESCAPE:
            break
        # JSON has no escape for a single quote.
        emit("'" if match[1] == "'" else match[0])
    emit('"')


class PairReader:
    """Reads one call's key-value arguments, and emits them as a JSON object.

    Where values have no quotes, only the schema can tell the string 12 from the number.
    """

    def __init__(
        self, scanner: Scanner, emit: Emit, format: Format, tool: Tool | None, guided: bool
    ) -> None:
        pairs = format.pairs
        assert pairs
        self._examples = Examples.of(format, guided)
        self._scanner = scanner
        self._emit = emit
        self._pairs = pairs
        self._guided = guided
        self._root = schemas.arguments(tool.parameters) if tool else {}
        self._strict = bool(tool and tool.strict)
        self._unclosed = []
        if pairs.unclosed and not guided:
            keys = "|".join(map(escape, schemas.properties(self._root))) or "(?!)"
            self._unclosed = [pairs.unclosed.replace(NAME, f"({keys})")]

    def read(self) -> Waiting[None]:
        yield from self._read_members(self._root, is_array=False, depth=0)

    def _read_members(self, schema: dict[str, Any], is_array: bool, depth: int) -> Waiting[None]:
        scanner, emit, pairs = self._scanner, self._emit, self._pairs
        opener, closer = "[]" if is_array else "{}"
        emit(opener)
        separator = ""
        while opening := (yield from scanner.take(pairs.opening)):
            emit(separator)
            separator = ", "
            if is_array:
                member = schema.get("items")
            else:
                key = opening["key"].strip()
                emit(f"{_json(key)}: ")
                member = schemas.properties(schema).get(key)
            if pairs.quote:
                yield from read_literal(scanner, emit, self._examples, pairs.quote)
            else:
                yield from self._read_unquoted(opening, member, depth)
        emit(closer)

    def _read_unquoted(self, opening: Match, schema: Any, depth: int) -> Waiting[None]:
        """Read a value, and what closes it."""
        scanner, emit, pairs = self._scanner, self._emit, self._pairs
        closing = pairs.closing.replace(NAME, escape(opening["key"]))
        allowed = self._allowed_types(opening, schema)
        may_nest = pairs.item_key and not _is_only(allowed, "string") and depth < _MAX_DEPTH
        nested_pair = None
        if may_nest:
            nested_pair = yield from scanner.peek(pairs.opening)
        if nested_pair:
            is_array = nested_pair["key"] == pairs.item_key and not _is_only(allowed, "object")
            nested = schemas.container(schema, self._root)
            yield from self._read_members(nested, is_array, depth + 1)
        elif may_nest and allowed & {"array", "object"} and (yield from scanner.peek(closing)):
            emit("[]" if "array" in allowed else "{}")
        elif self._guided and not schemas.raw_text(schema, self._root, self._strict):
            # The grammar has the model write this value as JSON.
            yield from read_literal(scanner, emit, None)
            yield from scanner.run(r"\s")
        elif "null" in allowed and (yield from scanner.take(f"(null|None){closing}")):
            emit("null")
            return
        else:
            closing = yield from self._read_raw_value(closing, allowed)
        yield from scanner.take(closing)

    def _read_raw_value(self, closing: str, allowed: set[str]) -> Waiting[str]:
        """Read a value that is plain text. Returns the pattern that ends it."""
        scanner, emit, pairs = self._scanner, self._emit, self._pairs
        ends = [closing, *self._unclosed]
        starts = "\n<" + pairs.after.lstrip()[:1]
        is_string = _is_only(allowed, "string")
        if pairs.cdata and (yield from scanner.take(r"<!\[CDATA\[")):
            closing = rf"\]\]>{closing}"
            ends.insert(0, closing)
            starts += "]"
            is_string = True
        if is_string:
            emit('"')
            end = yield from read_raw_text(scanner, _escaping(emit), starts, ends, self._examples)
            emit('"')
        else:
            # Its type is known only once it is whole, so it is not streamed.
            pieces: list[str] = []
            end = yield from read_raw_text(scanner, pieces.append, starts, ends, self._examples)
            emit(_json(_coerce("".join(pieces), allowed)))
        return end or closing

    def _allowed_types(self, opening: Match, schema: Any) -> set[str]:
        """The types that the schema allows, narrowed by the value's label if it has one."""
        allowed = schemas.types(schema, self._root)
        label = None if self._guided else opening.groupdict().get("kind")
        labelled = {kind for kind, spelled in self._pairs.kinds if spelled == label}
        if not allowed:
            return labelled
        return (allowed & labelled) or allowed


def _is_only(allowed: set[str], kind: str) -> bool:
    """Whether this is the one type that is allowed, apart from null."""
    return allowed - {"null"} == {kind}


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
    if kind == "string" or ("string" in allowed and kind not in allowed):
        return text
    return value


def _escaping(emit: Emit) -> Emit:
    return lambda text: emit(_json(text)[1:-1])


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
