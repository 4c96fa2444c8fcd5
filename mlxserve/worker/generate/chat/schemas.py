"""What a tool's JSON schema says of one parameter. It is the client's, and may hold anything."""

import json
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


def properties(schema: dict[str, Any]) -> dict[str, Any]:
    listed = schema.get("properties")
    return listed if isinstance(listed, dict) else {}


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


def arguments(schema: dict[str, Any]) -> dict[str, Any]:
    """A tool's schema, or the object that it only refers to."""
    forms = _forms(schema, schema)
    if len(forms) != 1 or forms[0] is schema:
        return schema
    return {key: schema[key] for key in ("$defs", "definitions") if key in schema} | forms[0]


def types(schema: Any, root: dict[str, Any]) -> set[str]:
    """The types that it admits. None at all means that it does not say."""
    named = {name for form in _forms(schema, root) for name in _own_types(form)}
    return named | {"integer"} if "number" in named else named


class RawText(NamedTuple):
    # None for any string.
    choices: list[str] | None
    nullable: bool


def raw_text(schema: Any, root: dict[str, Any], strict: bool) -> RawText | None:
    """What a value may be, if a grammar can leave it unquoted. Any other is written as JSON."""
    forms, admitted = _forms(schema, root), types(schema, root)
    plain = all(form.keys() - _ANNOTATIONS <= {"type", "enum", "const"} for form in forms)
    if admitted - {"null"} != {"string"} or (strict and not plain):
        return None
    listed = [_values(form) for form in forms if "string" in _own_types(form)]
    if any(values is None for values in listed):
        return RawText(None, "null" in admitted)
    choices = [each for values in listed for each in values or [] if isinstance(each, str)]
    return RawText(choices, "null" in admitted) if choices else None


def _forms(schema: Any, root: dict[str, Any], depth: int = 0) -> list[dict[str, Any]]:
    """Its alternatives, with references followed."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return []
    own = schema.keys() - _ANNOTATIONS - {"$defs", "definitions", "$schema"}
    if own == {"$ref"}:
        target: Any = root
        for step in str(schema["$ref"]).split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return _forms(target, root, depth + 1)
    options = schema[min(own)] if own in ({"anyOf"}, {"oneOf"}, {"allOf"}) else None
    if not isinstance(options, list) or ("allOf" in own and len(options) > 1):
        return [schema]
    return [form for each in options for form in _forms(each, root, depth + 1)]


def _own_types(form: dict[str, Any]) -> set[str]:
    if stated := form.get("type"):
        return {str(each).lower() for each in (stated if isinstance(stated, list) else [stated])}
    return set(map(type_of, _values(form) or []))


def _values(form: dict[str, Any]) -> list[Any] | None:
    listed = [form["const"]] if "const" in form else form.get("enum")
    return listed if isinstance(listed, list) else None


def lists_its_keys(schema: dict[str, Any]) -> bool:
    """Whether an object that has the required ones of its properties, and no others, is valid."""
    known = {"type", "properties", "required", "additionalProperties"}
    return schema.keys() - _ANNOTATIONS <= known | {"$defs", "definitions", "$schema", "$id"}


def standalone(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """A property's schema, with what it refers to."""
    return {"allOf": [moved(schema, "root")], "$defs": {"root": moved(root, "root")}}


def moved(schema: Any, name: str) -> Any:
    """With its references changed for a place in `$defs`."""
    if isinstance(schema, dict):
        schema = {key: value for key, value in schema.items() if key != "$id"}
    return json.loads(json.dumps(schema).replace('"$ref": "#', f'"$ref": "#/$defs/{name}'))
