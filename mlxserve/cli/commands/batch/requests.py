"""Reads a batch's input: one request on each line, in the format of OpenAI's Batch API."""

import hashlib
import sys
from codecs import BOM_UTF8
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from mlxserve.api.server.decoding import decode
from mlxserve.protocol.errors import ServeError

URLS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/embeddings",
    "/v1/rerank",
)
CustomId = str | int


class _Named(msgspec.Struct):
    """A line's id alone, so that an error in the rest of it can name its request."""

    custom_id: CustomId


class _Fields(_Named):
    url: str
    body: dict[str, Any]
    method: str = "POST"


@dataclass(frozen=True)
class BatchRequest:
    """A line that holds a request. Its body is checked by the route, as any client's is."""

    line: int
    custom_id: CustomId
    url: str
    body: dict[str, Any]

    def result_id(self, model: str) -> str:
        """Its result's id. It is a hash, so that a later run can tell if the request changed."""
        request = [self.custom_id, self.url, self.body | {"model": model}]
        digest = hashlib.sha256(msgspec.json.encode(request, order="sorted"))
        return f"batch_req_{digest.hexdigest()[:32]}"


@dataclass(frozen=True)
class BadLine:
    """A line that cannot be run, and why."""

    line: int
    custom_id: CustomId | None
    error: ServeError


def read_requests(name: str) -> tuple[list[BatchRequest], list[BadLine]]:
    """Read a file, or standard input for `-`. One with no request at all is an error."""
    try:
        content = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise ServeError(f"cannot read {name}: {error.strerror}") from None
    requests: dict[CustomId, BatchRequest] = {}
    bad = []
    for number, line in enumerate(content.removeprefix(BOM_UTF8).splitlines(), start=1):
        if not line.strip():
            continue
        custom_id = None
        try:
            custom_id = decode(line, _Named).custom_id
            if custom_id in requests:
                raise ServeError(f"line {requests[custom_id].line} has this `custom_id` too")
            requests[custom_id] = _request(number, decode(line, _Fields))
        except ServeError as error:
            if error.field is None:
                # The decoder calls the line "the body".
                error = ServeError(error.naming("it"), error.fault)
            bad.append(BadLine(number, custom_id, error))
    if not requests:
        cause = f"Line {bad[0].line}: {bad[0].error.message}" if bad else "It is empty"
        raise ServeError(
            f"{name} has no requests. Each is a line of JSON in UTF-8, with `custom_id`, `url` "
            f"and `body`. {cause}"
        )
    return list(requests.values()), bad


def _request(number: int, fields: _Fields) -> BatchRequest:
    if fields.method.upper() != "POST":
        raise ServeError(f"`method` must be POST, not {fields.method[:200]!r}")
    # Azure's batch files leave out the /v1.
    url = "/v1" + fields.url.removeprefix("/v1")
    if url not in URLS:
        raise ServeError(f"`url` must be one of {', '.join(URLS)}, not {fields.url[:200]!r}")
    return BatchRequest(number, fields.custom_id, url, fields.body)
