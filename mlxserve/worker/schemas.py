"""What a tool's JSON schema says of one parameter. It is the client's, and may hold anything."""

import json
from typing import Any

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


def properties(schema: dict[str, Any]) -> dict[str, Any]:
    listed = schema.get("properties")
    return listed if isinstance(listed, dict) else {}


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


def types(schema: Any, root: dict[str, Any], depth: int = 0) -> set[str]:
    """The types that it admits. None at all means that it does not say."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return set()
    if stated := schema.get("type"):
        named = {str(each).lower() for each in (stated if isinstance(stated, list) else [stated])}
        return named | {"integer"} if "number" in named else named
    if "const" in schema:
        return {type_of(schema["const"])}
    if isinstance(values := schema.get("enum"), list):
        return set(map(type_of, values))
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return types(target, root, depth + 1)
    options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    listed = options if isinstance(options, list) else []
    return {name for each in listed for name in types(each, root, depth + 1)}


def is_plain_string(schema: Any) -> bool:
    """Any string, or one of a list. A grammar has any other value written as JSON."""
    return (
        isinstance(schema, dict)
        and schema.get("type") == "string"
        and schema.keys() - _ANNOTATIONS <= {"type", "enum"}
    )


def lists_its_keys(schema: dict[str, Any]) -> bool:
    """Whether an object that has the required ones of its properties, and no others, is valid."""
    known = {"type", "properties", "required", "additionalProperties"}
    return schema.keys() - _ANNOTATIONS <= known | {"$defs", "definitions", "$schema", "$id"}


def standalone(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """A property's schema, with what it refers to."""
    whole = {key: value for key, value in root.items() if key != "$id"}
    joined = json.dumps({"allOf": [schema], "$defs": {"root": whole}})
    result: dict[str, Any] = json.loads(joined.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return result
