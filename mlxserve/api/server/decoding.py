"""Decodes a JSON body into its type, within the limits on its depth and its count of values."""

import asyncio
import re
from codecs import BOM_UTF8
from typing import Any, TypeVar

import msgspec

from mlxserve.api.dialects.content import History, without_half_pairs
from mlxserve.protocol.errors import ServeError, Wording, field_error
from mlxserve.settings.declared import Settings

T = TypeVar("T")

_NESTED = (list, dict, msgspec.Struct)
_SLICE_BYTES = 2**18
# A string, a list or an object takes about as long to build as this many numbers.
_COMPOUND = 5


async def count_values(body: bytes | bytearray, limit: int) -> int:
    """Count a body's values without building any, and refuse it as soon as it has too many.

    The decoder holds the GIL throughout, so only a limit can keep it from stalling the server.
    """
    count = 0
    in_string = False
    # A backslash at the end of one slice escapes the first byte of the next.
    escape = b""
    for start in range(0, len(body), _SLICE_BYTES):
        if start:
            await asyncio.sleep(0)
        piece = escape + body[start : start + _SLICE_BYTES]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        # Between the quotes that are left, runs are inside and outside strings by turns.
        runs = piece.split(b'"')
        if in_string:
            # Its string was counted with the last slice.
            runs = runs[1:]
        if not runs:
            continue
        outside = b"".join(runs[::2])
        num_strings = len(runs) // 2
        in_string = len(runs) % 2 == 0
        count += outside.count(b",")
        count += _COMPOUND * (num_strings + outside.count(b"[") + outside.count(b"{"))
        if count > limit:
            raise ServeError(
                f"the body has over {limit} values (--max-json-values): "
                "send fewer messages, token ids or choices"
            )
    return count


def decode(
    body: bytes | bytearray,
    shape: type[T],
    strict: bool = True,
    max_depth: int = Settings.max_json_depth,
) -> T:
    """Parse and validate JSON as `shape`, or raise a `ServeError` that names the field."""
    text = memoryview(body)
    if body.startswith(BOM_UTF8):
        text = text[len(BOM_UTF8) :]
    try:
        decoded = msgspec.json.decode(text, type=shape, strict=strict)
    except RecursionError:
        raise _too_deep(max_depth) from None
    except msgspec.ValidationError as error:
        field, cause = _field_and_cause(error)
        if strict and re.match(r"Expected `int.*got `float`", cause):
            # Languages with one type of number write 40 as 40.0.
            return decode(body, shape, False, max_depth)
        history: History | None = getattr(shape, "history", None)
        if history and (readable := history.without_unknown(text, field)):
            return decode(readable, shape, strict, max_depth)
        if not field:
            raise ServeError(cause) from None
        raise field_error(field, f": {cause}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        repaired = without_half_pairs(body)
        if repaired != body:
            return decode(repaired, shape, strict, max_depth)
        raise ServeError(Wording("the body", f" is not valid JSON in UTF-8: {error}")) from None
    _check_depth(decoded, max_depth)
    return decoded


def _field_and_cause(error: msgspec.ValidationError) -> tuple[str, str]:
    """Split msgspec's error, which has only its text: "Expected `int` - at `$.n`"."""
    cause, _, path = str(error).partition(" - at `")
    return path.rpartition("$")[2].strip(".`"), cause


def _check_depth(value: Any, limit: int) -> None:
    """Refuse JSON that is nested too deeply.

    It walks the decoded value, so that megabytes of base64 are not searched for brackets.
    """
    level = [value]
    for _ in range(limit + 1):
        level = [node for node in level if isinstance(node, _NESTED)]
        if not level:
            return
        level = [child for node in level for child in _children(node)]
    raise _too_deep(limit)


def _children(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.astuple(value)
    return value.values() if isinstance(value, dict) else value


def _too_deep(limit: int) -> ServeError:
    return ServeError(f"the JSON is nested more than {limit} deep (--max-json-depth)")
