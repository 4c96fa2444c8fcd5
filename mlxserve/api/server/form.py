"""Reads a multipart form in memory. Starlette's own reader would spool uploads to disk."""

import asyncio
import io
from collections import defaultdict
from typing import Any

from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from mlxserve.api.server.http import HttpCall
from mlxserve.protocol.errors import ServeError

_SLICE_BYTES = 2**16


async def read_form(call: HttpCall) -> dict[str, list[str | io.BytesIO]]:
    """Return each field's values. The raw body is released, so an upload is not held twice."""
    kind, options = parse_options_header(call.headers.get("content-type"))
    if kind != b"multipart/form-data" or b"boundary" not in options:
        raise ServeError("the body must be a multipart/form-data form, with the sound as `file`")
    form: defaultdict[str, list[str | io.BytesIO]] = defaultdict(list)
    ended: list[bool] = []

    def keep(part: Any) -> None:
        name = part.field_name.decode(errors="replace").removesuffix("[]")
        is_file = hasattr(part, "file_object")
        form[name].append(part.file_object if is_file else (part.value or b"").decode())

    body, call.content = call.content, bytearray()
    config = {"MAX_MEMORY_FILE_SIZE": len(body) + 1}
    try:
        parser = FormParser(
            kind.decode(),
            keep,
            keep,
            lambda: ended.append(True),
            options[b"boundary"],
            config=config,
        )
        await _feed(parser, body)
    except UnicodeError:
        raise ServeError("a field of the form is not UTF-8 text: a file needs a filename") from None
    except FormParserError as error:
        raise ServeError(f"the form cannot be read: {error}") from None
    if not ended:
        raise ServeError("the form is cut short: it lacks its closing boundary")
    return form


async def _feed(parser: FormParser, body: bytearray) -> None:
    """Parse a body in slices, so that other requests are served meanwhile."""
    try:
        for start in range(0, len(body), _SLICE_BYTES):
            parser.write(bytes(body[start : start + _SLICE_BYTES]))
            await asyncio.sleep(0)
        parser.finalize()
    finally:
        # The library's two parsers refer to each other, which would keep the upload in memory.
        parser.parser = None
