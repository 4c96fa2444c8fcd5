"""Reads `run --format`: JSON of any shape, or of a schema's."""

import json
from pathlib import Path
from typing import Any

from mlxserve.protocol.errors import ServeError


def response_format(value: str) -> dict[str, Any]:
    """The `response_format` for the word `json`, a schema's file, or a schema itself."""
    if value.lower() == "json":
        return {"type": "json_object"}
    is_inline = value.lstrip().startswith("{")
    name = "the schema" if is_inline else value
    try:
        schema = json.loads(value if is_inline else Path(value).expanduser().read_bytes())
    except OSError as error:
        problem = f"takes `json` or a schema's file, and {value} cannot be read ({error.strerror})"
        raise ServeError(f"--format {problem}") from None
    except ValueError as error:
        raise ServeError(f"--format: {name} is not valid JSON: {error}") from None
    # OpenAI's tools save a schema inside these. As schemas, they would allow any answer.
    is_strict = False
    for wrapper in ("response_format", "json_schema", "schema"):
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
            is_strict = schema.get("strict") is True
            schema = schema[wrapper]
    if not isinstance(schema, dict):
        raise ServeError(f'--format: {name} must hold an object, such as {{"type": "array"}}')
    return {"type": "json_schema", "json_schema": {"schema": schema, "strict": is_strict}}
