"""The field types and translations that the dialects' bodies share."""

import json
import re
from collections.abc import Sized
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from mlxserve.protocol.errors import Fault, ServeError, field_error
from mlxserve.protocol.parts import Part, Source
from mlxserve.protocol.request import Constraint, Tool, ToolCall, Tools
from mlxserve.router.tasks.earlier_media import left_out
from mlxserve.settings.types import MAX_FACTOR, MAX_PENALTY, MAX_TEMPERATURE, MIN_FACTOR

# llama-server's clients say "no limit" with -1.
Limit = Annotated[int, Meta(ge=-1, lt=2**31)]
Count = Annotated[int, Meta(ge=1, lt=2**31)]
TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
Texts = str | list[str | TokenId | list[TokenId]]
Probability = Annotated[float, Meta(ge=0, le=1)]
Temperature = Annotated[float, Meta(ge=0, le=MAX_TEMPERATURE)]
Penalty = Annotated[float, Meta(ge=-MAX_PENALTY, le=MAX_PENALTY)]
Factor = Annotated[float, Meta(ge=MIN_FACTOR, le=MAX_FACTOR)]
MAX_TOP_LOGPROBS = 20
TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Choice = Literal["auto", "none", "required"]
Schema = dict[str, Any]

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")


class ModelQuery(Struct):
    """A query string that may name a model."""

    model: str | None = None


def unsupported(field: str, detail: str = "") -> ServeError:
    """Build the error for a field that we cannot honour."""
    return field_error(field, f"is not supported{detail}", Fault.UNSUPPORTED)


def required(field: str) -> ServeError:
    """Build the error for a missing field."""
    return field_error(field, "is required")


def require_messages(messages: Sized) -> None:
    if not messages:
        raise field_error("messages", "is empty: it needs at least one")


def given(**values: float | None) -> dict[str, int | float]:
    """Return the values that are not None."""
    return {name: value for name, value in values.items() if value is not None}


def positive(limit: int | None) -> int | None:
    """Return a limit, or None if it is 0 or less, which is how some clients say "no limit"."""
    if limit is None or limit <= 0:
        return None
    return limit


def num_alternatives(logprobs: bool | None, top_logprobs: int | None) -> int | None:
    """Translate `logprobs` and `top_logprobs` to the Request's `logprobs`."""
    if not logprobs:
        return None
    return top_logprobs or 0


def stop_strings(stop: str | list[str] | None) -> list[str]:
    """Normalise one stop string or several to a list, leaving out empty ones."""
    if isinstance(stop, str):
        stop = [stop]
    return [string for string in stop or [] if string]


def texts_or_tokens(value: Texts, field: str) -> list[str | list[int]]:
    """Normalise one text, one list of token ids, or a list of either, to a list of inputs."""
    items = [value] if isinstance(value, str) else value
    if not items:
        raise field_error(field, "is empty")
    ids = [item for item in items if isinstance(item, int)]
    inputs = [item for item in items if not isinstance(item, int)]
    if ids and inputs:
        raise field_error(field, "mixes token ids with whole texts")
    return inputs or [ids]


def tool(
    where: str,
    name: str | None,
    description: str | None,
    schema: Schema | None,
    strict: bool | None,
    deferred: bool = False,
) -> Tool:
    """Validate a tool's definition. `where` is the path of its schema in the body."""
    name = name or ""
    if not _TOOL_NAME.fullmatch(name):
        field = where.rpartition(".")[0] + ".name"
        cause = f"must be 1 to 128 letters, digits or `_.:/-`, not {name[:200]!r}"
        raise field_error(field, cause)
    schema = schema or {"type": "object", "properties": {}}
    if str(schema.get("type", "object")).lower() != "object":
        raise field_error(where, "must be the schema of an object")
    return Tool(where, name, description or "", schema, bool(strict), deferred)


def tool_call(
    call_id: str | None, name: str | None, arguments: str | dict[str, Any] | None
) -> ToolCall:
    """Translate an earlier call that a client sends back, with arguments as text or an object."""
    if isinstance(arguments, dict):
        arguments = json.dumps(arguments)
    return ToolCall(call_id or "", name or "", arguments or "")


def vendors_tool(where: str, name: str) -> str:
    """Leave out a tool that its vendor defines or runs, and return the note for the model."""
    return left_out(f"the tool {name[:100]!r}", "this server cannot provide it", where)


def tools(
    offered: list[Tool], choice: Choice, only: list[str], parallel: bool | None, missing: list[str]
) -> Tools:
    """Validate the tools and the choice among them. `only` limits the choice to those names."""
    names: set[str] = set()
    for candidate in offered:
        if candidate.name in names:
            raise field_error("tools", f"has two named {candidate.name!r}")
        names.add(candidate.name)
    for name in only:
        if name not in names:
            cause = f"names {name[:200]!r}, which is not among the `tools`"
            raise field_error("tool_choice", cause)
    if choice == "required" and not offered:
        cause = "requires a call, but `tools` has none that a model can call"
        raise field_error("tool_choice", cause)
    return Tools(offered, choice, only, parallel is not False, missing)


def json_format(
    where: str, kind: str, schema: Schema | None, field: str, strict: bool | None
) -> Constraint | None:
    """Translate a response format to a constraint. `field` is the schema's path in `where`."""
    match kind:
        case "text":
            return None
        case "json_object":
            return Constraint(where, "json", schema or {"type": "object"}, bool(strict))
        case "json_schema" if schema is None:
            raise required(f"{where}.{field}")
        case "json_schema":
            return Constraint(f"{where}.{field}", "json", schema, bool(strict))
    raise unsupported(f"{where}.type", f" as {kind[:200]!r}")


def paragraphs(parts: list[Part]) -> list[Part]:
    """Put a blank line between adjacent blocks of text, which must not run together."""
    spaced: list[Part] = []
    for part in filter(None, parts):
        # A document becomes text, which ends with a blank line of its own.
        is_text = isinstance(part, str) or (isinstance(part, Source) and part.kind == "document")
        if is_text and spaced and isinstance(spaced[-1], str):
            spaced.append("\n\n")
        spaced.append(part)
    return spaced
