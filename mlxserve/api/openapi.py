"""The OpenAPI 3.1 description of the server, made from its routes and their handlers' types."""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from starlette.routing import compile_path

from mlxserve import __version__
from mlxserve.api.dialects.answer import Json
from mlxserve.api.dialects.content import LEFT_OUT
from mlxserve.api.dialects.openai import audio
from mlxserve.api.server.handlers import Declared, Handler
from mlxserve.api.server.http import ErrorShape
from mlxserve.protocol.errors import field_error

_REFERENCE = "#/components/schemas/{name}"
# The handlers that read a multipart form, and the type of its fields other than `file`.
_FORMS: dict[Handler, Any] = {
    audio.transcriptions: audio.AudioBody,
    audio.translations: audio.AudioBody,
}
_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def describe_routes(
    routes: list[tuple[str, str, Handler]], error_shape: Callable[[str], ErrorShape]
) -> Json:
    """Build the document. `error_shape` gives the format of a path's errors."""
    schemas, components = _schemas(handler for _, _, handler in routes)
    paths: dict[str, Json] = {}
    for method, path, handler in routes:
        _, template, path_parameters = compile_path(path)
        declared = Declared.by(handler)
        operation = _heading(method, template, handler)
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in path_parameters
        ]
        if declared.query:
            operation["parameters"] += _query_parameters(declared.query)
        if declared.body:
            operation["requestBody"] = _body("application/json", schemas[declared.body])
        elif handler in _FORMS:
            operation["requestBody"] = _form(schemas[_FORMS[handler]])
        operation["responses"] = _responses(error_shape(path))
        paths.setdefault(template, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "mlxserve", "version": __version__},
        # The empty choice is that of a server with no --api-key.
        "security": [{"bearer": []}, {"header": []}, {}],
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": _SECURITY_SCHEMES},
    }


def _schemas(handlers: Iterable[Handler]) -> tuple[dict[Any, Json], dict[str, Json]]:
    """The schema of each type of body, and the named schemas that those refer to."""
    found = [Declared.by(handler).body or _FORMS.get(handler) for handler in handlers]
    types = [body for body in found if body]
    schemas, components = msgspec.json.schema_components(types, ref_template=_REFERENCE)
    opened = {name: _with_unknown_types(schema) for name, schema in components.items()}
    return dict(zip(types, schemas, strict=True)), opened


def _with_unknown_types(schema: Json) -> Json:
    """Let a content block be of a type that we do not read, as `History` does for the decoder."""
    kind = schema.get("properties", {}).get("type", {})
    for choice in kind.get("anyOf", [kind]):
        if LEFT_OUT in choice.get("enum", []):
            choice["enum"].remove(LEFT_OUT)
            unknown = {
                "description": "Any other type is left out, with a notice.",
                "type": "object",
                "required": ["type"],
                "properties": {"type": {"type": "string", "not": {"enum": choice["enum"]}}},
            }
            return {"anyOf": [schema, unknown]}
    return schema


def _heading(method: str, path: str, handler: Handler) -> Json:
    """An operation's id, and its summary and description from the handler's docstring."""
    summary, _, description = (inspect.getdoc(handler) or "").partition("\n\n")
    words = re.findall(r"[a-z0-9]+", f"{method} {path}".lower())
    heading = {"operationId": "_".join(words), "summary": summary}
    if description:
        heading["description"] = description
    return heading


def _query_parameters(query: Any) -> list[Json]:
    _, components = msgspec.json.schema_components([query])
    schema = components[query.__name__]
    return [
        {"name": name, "in": "query", "required": name in schema["required"], "schema": value}
        for name, value in schema["properties"].items()
    ]


def _body(media_type: str, schema: Json) -> Json:
    return {"required": True, "content": {media_type: {"schema": schema}}}


def _form(fields: Json) -> Json:
    file = {"type": "string", "format": "binary", "contentMediaType": "application/octet-stream"}
    upload = {"type": "object", "required": ["file"], "properties": {"file": file}}
    return _body("multipart/form-data", {"allOf": [upload, fields]})


def _responses(error_shape: ErrorShape) -> Json:
    """Replies have no declared types, so a success has no schema, and an error has an example."""
    example = error_shape(field_error("model", "is required"))
    return {
        "2XX": {"description": "The reply, whole or as a stream."},
        "default": {
            "description": "An error.",
            "content": {"application/json": {"example": example}},
        },
    }
