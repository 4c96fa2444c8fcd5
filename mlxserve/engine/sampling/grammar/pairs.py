"""The rules for a tool's arguments, in formats that write them as key-value pairs and not JSON."""

import json
from typing import Any

from mlxserve.chat import schemas
from mlxserve.chat.formats import (
    EXAMPLE_NAME,
    KIND,
    NAME,
    OPTIONAL_NEWLINE,
    Format,
)
from mlxserve.engine.sampling.grammar.lark import ANYTHING, LarkRules, literal
from mlxserve.engine.sampling.grammar.schema.fitting import Unenforced
from mlxserve.engine.sampling.grammar.validation import (
    schema_error,
)
from mlxserve.protocol.request import Tool

# A schema may refer to itself. Values nested deeper than this are JSON.
_MAX_NESTING = 4
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/"""


class PairRules:
    """Writes the rules for one tool's key-value arguments.

    A `path` has a step such as `properties/name` or `items` for each level above a value.
    """

    def __init__(self, rules: LarkRules, format: Format, tool: Tool) -> None:
        assert format.pairs
        self._rules = rules
        self._pairs = format.pairs
        self._tool = tool
        self._root = tool.parameters
        # Any number of whole calls that a string quotes, whose markup does not end it.
        self._examples = ""
        if format.example_markup:
            start, end = format.example_markup
            spelled = f" /{EXAMPLE_NAME}/ ".join(map(literal, start.split(NAME)))
            opening = rules.add(f"{ANYTHING} {spelled}", lazy=True)
            self._examples = f"({opening} {rules.through(end)})*"

    def members(self, schema: dict[str, Any], path: list[str]) -> str:
        """The expression for the pairs of an object."""
        rules, pairs = self._rules, self._pairs
        required = schemas.required(schema)
        others = schema.get("additionalProperties", True)
        listed = list((schemas.properties(schema) or dict.fromkeys(required, others)).items())
        if pairs.in_alphabetical_order:
            listed.sort(key=lambda item: item[0].lower())
        separator = literal(pairs.separator)
        # A grammar cannot repeat an unlisted key in a closing tag.
        if not listed and NAME not in pairs.after and self._is_possible(others):
            opening, _, closing = map(self._labelled, pairs.before.partition(NAME))
            value = f"{self._json(others)} {literal(pairs.after)}"
            pair = rules.add(f"{opening} /[A-Za-z0-9_.-]+/ {closing} {value}")
            return f"({pair} ({separator} {pair})*)?"
        # The rules are built from the last key backwards. Each key gets two for the pairs from it
        # on: `first` for where no pair came before it, and `later` for where one did.
        later = first = '""'
        for key, value_schema in reversed(listed):
            optional = key not in required
            if optional and not self._is_possible(value_schema):
                continue
            pair = self._pair(key, value_schema, [*path, f"properties/{key}"])
            if optional:
                first = rules.add(f"{pair} {later} | {first}")
                later = rules.add(f"({separator} {pair})? {later}")
            else:
                first = rules.add(f"{pair} {later}")
                later = rules.add(f"({separator} {pair}) {later}")
        return first

    def _pair(self, key: str, schema: Any, path: list[str]) -> str:
        value = self._value(schema, self._pairs.after.replace(NAME, key), path)
        return self._rules.add(f"{self._labelled(self._pairs.before, key)} ({value})")

    def _value(self, schema: Any, closing: str, path: list[str]) -> str:
        """The expression for one value, and `closing` after it."""
        after = literal(closing)
        raw = schemas.raw_text(schema, self._root, self._tool.strict)
        if raw is None:
            return f"({self._structured(schema, path)}) {after}"
        cause = "this model writes the string as plain text"
        unchecked = [Unenforced(name, "/".join(["#", *path]), cause) for name in raw.unchecked]
        self._rules.enforcement.record_unenforced(self._tool.where, self._tool.strict, unchecked)
        value = self._string(raw.choices, closing)
        # Without quotes or choices, any text is allowed, and so null is already.
        if raw.nullable and (self._pairs.quote or raw.choices):
            value += f' | ("null" | "None") {after}'
        return value

    def _string(self, choices: list[str] | None, closing: str) -> str:
        """The expression for any string, or one of `choices`, and `closing` after it."""
        rules, pairs = self._rules, self._pairs
        quote, after = literal(pairs.quote), literal(closing)
        if pairs.escapes:
            return f"({' | '.join(self._escaped_spellings(choices))}) {after}"
        if choices:
            return f"{quote} {rules.one_of(choices)} {quote} {after}"
        if pairs.quote:
            return f"{quote} {self._examples} {rules.through(pairs.quote)} {after}"
        end = closing.strip("\n" + OPTIONAL_NEWLINE) or closing
        rest = closing.partition(end)[2]
        return f"{self._examples} {rules.through(end)} {literal(rest)}"

    def _escaped_spellings(self, choices: list[str] | None) -> list[str]:
        """The expressions for a Python string: in double quotes, and in single quotes."""
        if not choices:
            return [self._json({"type": "string"}), _SINGLE_QUOTED]
        spellings = [self._json({"enum": choices})]
        unescaped = [repr(choice) for choice in choices if repr(choice) == f"'{choice}'"]
        if unescaped:
            spellings.append(self._rules.one_of(unescaped))
        return spellings

    def _structured(self, schema: Any, path: list[str]) -> str:
        """A value that is no plain string: in the family's spelling if that is exact, or JSON."""
        pairs, target = self._pairs, schemas.resolved(schema, self._root)
        keywords = schemas.constraints(target)
        if not keywords or len(path) > _MAX_NESTING:
            return self._json(schema)
        kind = target.get("type")
        if kind == "boolean" and keywords == {"type"}:
            # Some templates print them as Python does.
            return '"true" | "false" | "True" | "False"'
        if kind == "array" and not self._is_possible(target.get("items", True)):
            return self._json(schema)
        if kind == "array" and pairs.quote and keywords <= {"type", "items"}:
            item = self._rules.add(self._value(target.get("items", {}), "", [*path, "items"]))
            return f'"[" ({item} ("," " "? {item})*)? "]"'
        if pairs.item_key:
            if kind == "array" and keywords <= {"type", "items", "minItems", "maxItems"}:
                item = self._pair(pairs.item_key, target.get("items", {}), [*path, "items"])
                return f"{item}{{{target.get('minItems', 0)},{target.get('maxItems', '')}}}"
            if kind == "object" and schemas.is_plain_object(target) and schemas.properties(target):
                return self.members(target, path)
        return self._json(schema)

    def _json(self, schema: Any) -> str:
        return self._rules.json_value(schemas.self_contained(schema, self._root))

    def _is_possible(self, schema: Any) -> bool:
        """Whether any value fits. Real schemas have optional parts that none does."""
        if isinstance(schema, bool):
            return schema
        if schema.keys() <= {"type"}:
            return True
        return not schema_error(schemas.self_contained(schema, self._root))

    def _labelled(self, text: str, key: str = "") -> str:
        """As `literal`, with any label for a value's type. The parser goes by the schema."""
        labels = " | ".join(sorted({json.dumps(label) for _, label in self._pairs.kinds}))
        return f" ({labels}) ".join(literal(piece, key) for piece in text.split(KIND))
