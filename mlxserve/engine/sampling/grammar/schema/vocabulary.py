"""JSON Schema's keywords: the values that each takes, and the type that it constrains."""

from collections.abc import Callable
from typing import Any, NamedTuple

TYPES = ("null", "boolean", "number", "string", "array", "object")


class Form(NamedTuple):
    """What a keyword's value must be."""

    description: str
    fits: Callable[[Any], bool]


def is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def type_names(value: Any) -> list[str]:
    """The types that a `type` lists. Gemini's clients write them in capitals."""
    if not isinstance(value, list):
        value = [value]
    names = [str(name).lower() for name in value]
    if "any" in names:
        return list(TYPES)
    return names


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_list(value: Any, fits: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(fits, value))


def _is_map(value: Any, fits: Callable[[Any], bool]) -> bool:
    return isinstance(value, dict) and all(map(fits, value.values()))


_ANY = Form("any value", lambda value: True)
_TYPE = Form(
    f"among {', '.join(TYPES)} and integer",
    lambda value: set(type_names(value)) <= {*TYPES, "integer"},
)
_FLAG = Form("true or false", lambda value: isinstance(value, bool))
_TEXT = Form("a string", lambda value: isinstance(value, str))
_LIST = Form("a list", lambda value: isinstance(value, list))
_NAMES = Form("a list of names", lambda value: _is_list(value, _TEXT.fits))
_NUMBER = Form("a number", _is_number)
# Draft 4 has a flag here, which modifies `minimum` or `maximum`.
_BOUND = Form("a number", lambda value: isinstance(value, int | float))
_COUNT = Form("a whole number", lambda value: _is_number(value) and value >= 0 and value % 1 == 0)
_SCHEMA = Form("a schema", is_schema)
_SCHEMAS = Form("a list of schemas", lambda value: _is_list(value, is_schema))
_ITEMS = Form("a schema", lambda value: is_schema(value) or _SCHEMAS.fits(value))
# A member that is no schema is reported by itself.
_MAP = Form("an object", lambda value: isinstance(value, dict))
_NEEDS = Form(
    "an object of schemas, or of lists of names",
    lambda value: _is_map(value, lambda need: is_schema(need) or _NAMES.fits(need)),
)

# By the type that they constrain. Any other keyword is an annotation.
_BY_TYPE: dict[str | None, dict[str, Form]] = {
    None: {
        "type": _TYPE,
        "const": _ANY,
        "enum": _LIST,
        "$ref": _TEXT,
        "$dynamicRef": _TEXT,
        "$recursiveRef": _TEXT,
        "allOf": _SCHEMAS,
        "anyOf": _SCHEMAS,
        "oneOf": _SCHEMAS,
        "not": _SCHEMA,
        "if": _SCHEMA,
        "then": _SCHEMA,
        "else": _SCHEMA,
    },
    "number": {
        "minimum": _NUMBER,
        "maximum": _NUMBER,
        "exclusiveMinimum": _BOUND,
        "exclusiveMaximum": _BOUND,
        "multipleOf": _NUMBER,
    },
    "string": {"minLength": _COUNT, "maxLength": _COUNT, "pattern": _TEXT, "format": _TEXT},
    "array": {
        "items": _ITEMS,
        "prefixItems": _SCHEMAS,
        "additionalItems": _SCHEMA,
        "unevaluatedItems": _SCHEMA,
        "minItems": _COUNT,
        "maxItems": _COUNT,
        "uniqueItems": _FLAG,
        "contains": _SCHEMA,
    },
    "object": {
        "properties": _MAP,
        "patternProperties": _MAP,
        "additionalProperties": _SCHEMA,
        "unevaluatedProperties": _SCHEMA,
        "propertyNames": _SCHEMA,
        "required": _NAMES,
        "minProperties": _COUNT,
        "maxProperties": _COUNT,
        "dependencies": _NEEDS,
        "dependentRequired": _NEEDS,
        "dependentSchemas": _NEEDS,
    },
}
FORMS = {name: form for forms in _BY_TYPE.values() for name, form in forms.items()}
CONSTRAINED_TYPE = {name: kind for kind, forms in _BY_TYPE.items() for name in forms}
COUNTS = frozenset(name for name, form in FORMS.items() if form is _COUNT)


def keywords_of(schema: dict[str, Any]) -> list[str]:
    """The keywords that constrain this schema's values, in their order."""
    allowed = set(TYPES)
    if "type" in schema and _TYPE.fits(schema["type"]):
        allowed = {"number" if name == "integer" else name for name in type_names(schema["type"])}
    return [
        name
        for name, value in schema.items()
        # Some clients write null for each keyword that is not set.
        if name in FORMS
        and CONSTRAINED_TYPE[name] in (None, *allowed)
        and (value is not None or name == "const")
    ]
