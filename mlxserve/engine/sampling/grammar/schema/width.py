"""Counts the alternatives that a schema makes the parser follow at once.

llguidance multiplies out an `allOf` of `anyOf`s. Ten rewritten `if`s on one object are a thousand
alternatives, which take it seconds to compile, and more than its parser can hold.
"""

import math
from typing import Any


def widest(schema: dict[str, Any]) -> int:
    """The most alternatives that any one value has, in a schema that a SchemaTree rendered."""
    counter = _WidthCounter(schema.get("$defs", {}))
    counter.uncounted += [schema, *schema.get("$defs", {}).values()]
    most = 1
    while counter.uncounted:
        most = max(most, counter.width(counter.uncounted.pop()))
    return most


class _WidthCounter:
    """Counts one value's alternatives at a time, and queues the schemas of its members."""

    def __init__(self, definitions: dict[str, Any]) -> None:
        self._definitions = definitions
        self._reference_widths: dict[str, int] = {}
        self.uncounted: list[Any] = []

    def width(self, schema: Any) -> int:
        if not isinstance(schema, dict):
            return 1
        self.uncounted += [schema.get("items"), schema.get("additionalProperties")]
        self.uncounted += schema.get("prefixItems", [])
        self.uncounted += schema.get("properties", {}).values()
        self.uncounted += schema.get("patternProperties", {}).values()
        width = math.prod(map(self.width, schema.get("allOf", [])))
        for name in ("anyOf", "oneOf"):
            width *= max(sum(map(self.width, schema.get(name, []))), 1)
        if "$ref" in schema:
            width *= self._reference_width(schema["$ref"].rpartition("/")[2])
        return width

    def _reference_width(self, name: str) -> int:
        if name not in self._reference_widths:
            # Set first, so that a cycle ends here.
            self._reference_widths[name] = 1
            self._reference_widths[name] = self.width(self._definitions[name])
        return self._reference_widths[name]
