"""Reads the JSON schema of a tool's parameters. The client wrote it, so it may hold anything."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAX_DEPTH = 4
# The keywords whose value is a schema or a list of them, and those that map names to schemas.
_APPLICATORS = {"items", "prefixItems", "contains", "additionalProperties", "propertyNames"}
_APPLICATORS |= {"anyOf", "oneOf", "allOf", "not", "if", "then", "else"}
_MAPS = {"properties", "patternProperties", "$defs", "definitions"}


def properties(schema: dict[str, Any]) -> dict[str, Any]:
    listed = schema.get("properties")
    return listed if isinstance(listed, dict) else {}


def constraints(schema: Any) -> set[str]:
    """The keywords of a schema that are more than annotations."""
    return schema.keys() - _ANNOTATIONS if isinstance(schema, dict) else set()


def required(schema: dict[str, Any]) -> list[str]:
    listed = schema.get("required")
    return list(map(str, listed)) if isinstance(listed, list) else []


def transformed(
    schema: dict[str, Any], change: Callable[[dict[str, Any]], dict[str, Any]]
) -> dict[str, Any]:
    """Apply `change` to a copy of each schema within this one, and then of the whole."""

    def inner(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(inner, value))
        if isinstance(value, dict):
            return transformed(value, change)
        return value

    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _APPLICATORS:
            copy[keyword] = inner(value)
        elif keyword in _MAPS and isinstance(value, dict):
            copy[keyword] = {name: inner(member) for name, member in value.items()}
    return change(copy)


def type_of(value: Any) -> str:
    """The JSON schema type of a decoded value."""
    return _TYPES[type(value)]


def arguments(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema of a tool's arguments, with a top-level reference followed."""
    alternatives = _alternatives(schema, schema)
    if len(alternatives) != 1 or alternatives[0] is schema:
        return schema
    return {key: schema[key] for key in ("$defs", "definitions") if key in schema} | alternatives[0]


def types(schema: Any, root: dict[str, Any]) -> set[str]:
    """The types that a schema allows. The set is empty if it does not say."""
    named = {
        name for alternative in _alternatives(schema, root) for name in _declared_types(alternative)
    }
    if "number" in named:
        named.add("integer")
    return named


def resolved(schema: Any, root: dict[str, Any]) -> Any:
    """What a schema refers to, if it is only a reference."""
    alternatives = _alternatives(schema, root)
    return alternatives[0] if len(alternatives) == 1 else schema


def container(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """The alternative of a schema that describes an object's or an array's members, if any."""
    for alternative in _alternatives(schema, root):
        if alternative.keys() & {"properties", "items"}:
            return alternative
    return {}


class RawText(NamedTuple):
    """The values that an unquoted string parameter may take."""

    # None for any string.
    choices: list[str] | None
    nullable: bool
    # The schema's other keywords, such as `pattern`, which unquoted text is not held to.
    unchecked: list[str]


def raw_text(schema: Any, root: dict[str, Any], strict: bool) -> RawText | None:
    """Describe a parameter that a grammar can leave unquoted. None if it must be JSON."""
    alternatives, allowed = _alternatives(schema, root), types(schema, root)
    keywords = {keyword for alternative in alternatives for keyword in constraints(alternative)}
    unchecked = sorted(keywords - {"type", "enum", "const"})
    if allowed - {"null"} != {"string"} or (strict and unchecked):
        return None
    nullable = any(map(_allows_null, alternatives))
    choices = []
    for alternative in alternatives:
        if "string" not in _declared_types(alternative):
            continue
        values = _values(alternative)
        if values is None:
            return RawText(None, nullable, unchecked)
        choices += [value for value in values if isinstance(value, str)]
    if not choices:
        return None
    return RawText(choices, nullable, unchecked)


def _allows_null(alternative: dict[str, Any]) -> bool:
    values = _values(alternative)
    return "null" in _declared_types(alternative) and (not values or None in values)


def _alternatives(schema: Any, root: dict[str, Any], depth: int = 0) -> list[dict[str, Any]]:
    """Flatten a schema's anyOf and oneOf, following references."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return []
    keywords = schema.keys() - _ANNOTATIONS - {"$defs", "definitions", "$schema"}
    if keywords == {"$ref"}:
        target: Any = root
        for step in str(schema["$ref"]).split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return _alternatives(target, root, depth + 1)
    if keywords not in ({"anyOf"}, {"oneOf"}, {"allOf"}):
        return [schema]
    options = schema[keywords.pop()]
    if not isinstance(options, list) or ("allOf" in schema and len(options) > 1):
        return [schema]
    return [
        alternative for option in options for alternative in _alternatives(option, root, depth + 1)
    ]


def _declared_types(alternative: dict[str, Any]) -> set[str]:
    stated = alternative.get("type")
    if not stated:
        return set(map(type_of, _values(alternative) or []))
    if isinstance(stated, list):
        return {str(name).lower() for name in stated}
    return {str(stated).lower()}


def _values(alternative: dict[str, Any]) -> list[Any] | None:
    """The values that `const` or `enum` lists, if there is either."""
    if "const" in alternative:
        return [alternative["const"]]
    listed = alternative.get("enum")
    return listed if isinstance(listed, list) else None


def is_plain_object(schema: dict[str, Any]) -> bool:
    """Whether any object with the required properties, and no unlisted ones, is valid."""
    return constraints(schema) <= {"type", "properties", "required", "additionalProperties"}


def self_contained(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """A property's schema, together with the definitions that it refers to."""
    return {"allOf": [schema], "$defs": root.get("$defs", {})}


def rebase_refs(schema: Any, name: str) -> Any:
    """Rewrite a schema's references, so that it can be nested at `$defs/name`."""
    return json.loads(json.dumps(schema).replace('"$ref": "#', f'"$ref": "#/$defs/{name}'))
