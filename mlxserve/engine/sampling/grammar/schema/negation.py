"""Writes the schema of exactly the values that another schema rejects.

A grammar cannot negate, so this is how `not`, `if` and an untagged `oneOf` are enforced.
"""

from typing import Any

from mlxserve.engine.sampling.grammar.schema.document import Document, Place
from mlxserve.engine.sampling.grammar.schema.patterns import none_of
from mlxserve.engine.sampling.grammar.schema.vocabulary import (
    CONSTRAINED_TYPE,
    FORMS,
    TYPES,
    is_schema,
    keywords_of,
    type_names,
)

Schema = dict[str, Any]

_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
# Each keyword is one more way to fail, which the parser follows beside the others.
_MAX_KEYWORDS = 40
_MAX_EXCLUDED_CHARACTERS = 200


class NoNegationError(Exception):
    """The rejected values have no schema that a grammar can enforce, or only a huge one."""


def negated(document: Document, place: Place) -> Schema | bool:
    """The negation of the schema at this place. It holds no reference."""
    return _Negator(document).negate(place)


def _any_of(options: list[Any]) -> Schema | bool:
    possible = [option for option in options if option is not False]
    return {"anyOf": possible} if possible else False


class _Negator:
    """Negates one schema, and counts its keywords, which also ends a cycle of references."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._keywords = 0

    def negate(self, place: Place) -> Schema | bool:
        if not is_schema(place.value):
            raise NoNegationError
        if isinstance(place.value, bool):
            return not place.value
        ways = []
        for name in keywords_of(place.value):
            self._keywords += 1
            if self._keywords > _MAX_KEYWORDS or not FORMS[name].fits(place.value[name]):
                raise NoNegationError
            # Only a value of its own type can fail a keyword.
            kind = CONSTRAINED_TYPE[name]
            failures = self._failures(place, name)
            if kind:
                failures = [{"type": kind} | failure for failure in failures]
            ways += failures
        return _any_of(ways)

    def _failures(self, place: Place, name: str) -> list[Any]:
        """A schema for each way in which a value can fail this keyword."""
        value = place.value[name]
        match name:
            case "type":
                return [_other_types(type_names(value))]
            case "const":
                return _other_values([value])
            case "enum":
                return _other_values(value)
            case "$ref" if target := self._document.target(place):
                return [self.negate(target)]
            case "allOf":
                return list(map(self.negate, place.at(name).items()))
            case "anyOf":
                return [{"allOf": list(map(self.negate, place.at(name).items()))}]
            case "required":
                return [{"properties": {key: False}} for key in value]
            case "properties":
                return [
                    {"properties": {key: self.negate(member)}, "required": [key]}
                    for key, member in place.at(name).members().items()
                ]
            case "additionalProperties" | "items" if value in (True, {}):
                return []
            case "minLength" | "minItems":
                return [{name.replace("min", "max"): int(value) - 1}] if value else []
            case "maxLength" | "maxItems":
                return [{name.replace("max", "min"): int(value) + 1}]
            case _ if name in _OPPOSITE_BOUNDS and not isinstance(value, bool):
                return [{_OPPOSITE_BOUNDS[name]: value}]
        raise NoNegationError


def _other_types(names: list[str]) -> Schema | bool:
    if "integer" in names and "number" not in names:
        # No keyword asks for a fraction.
        raise NoNegationError
    return _any_of([{"type": name} for name in TYPES if name not in names])


def _other_values(values: list[Any]) -> list[Schema]:
    if any(isinstance(value, list | dict) for value in values):
        raise NoNegationError
    texts = [value for value in values if isinstance(value, str)]
    if sum(map(len, texts)) > _MAX_EXCLUDED_CHARACTERS:
        raise NoNegationError
    options: list[Schema] = [{"type": "array"}, {"type": "object"}]
    options.append({"type": "string", "pattern": none_of(texts)})
    for constant in (None, True, False):
        if not any(value is constant for value in values):
            options.append({"const": constant})
    gap: Schema = {"type": "number"}
    for number in sorted({value for value in values if type(value) in (int, float)}):
        options.append(gap | {"exclusiveMaximum": number})
        gap = {"type": "number", "exclusiveMinimum": number}
    return [*options, gap]
