"""The routes that list the requests in progress, and cancel one."""

from typing import Any

import msgspec
from starlette.responses import Response

from mlxserve.api.manage.rights import managers_only, manages_models
from mlxserve.api.server.access import is_owner
from mlxserve.api.server.handlers import guarded_by
from mlxserve.api.server.http import HttpCall, json_response
from mlxserve.protocol.client import CLIENT, LOCAL
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.stages import Stage
from mlxserve.router.record import RequestRecord
from mlxserve.router.router import Router


class CancelBody(msgspec.Struct, forbid_unknown_fields=True):
    """The body of POST /requests/cancel."""

    # The server's own id, since two clients may have sent the same x-request-id.
    id: str


async def in_progress(router: Router, call: HttpCall) -> Response:
    """List the requests in progress, oldest first. Only the owner sees other clients'."""
    listed = list(map(_describe, _visible(router, call)))
    return json_response({"data": listed, "may_cancel": manages_models(router, call)})


@guarded_by(managers_only("only the owner may cancel a request:"))
async def cancel(router: Router, call: HttpCall, body: CancelBody) -> Response:
    """Cancel a request in progress. Its client gets an error that says so."""
    visible = _visible(router, call)
    for record in visible:
        if record.id == body.id:
            record.cancel()
            return json_response({"success": True})
    message = f"no request {body.id[:200]!r} is in progress"
    ids = [record.id for record in visible if record.given_id == body.id]
    if ids:
        message = f"{body.id!r} is a client's own id: give the server's ({', '.join(ids[:8])})"
    raise ServeError(message, Fault.NOT_FOUND, "id")


def _visible(router: Router, call: HttpCall) -> list[RequestRecord]:
    records = [record for record in router.records.values() if record.is_in_progress]
    if is_owner(call.scope):
        return records
    return [record for record in records if record.client == CLIENT.get()]


def _describe(record: RequestRecord) -> dict[str, Any]:
    seconds = record.seconds()
    output_tokens = record.count_output() if record.count_output else None
    speed = None
    if output_tokens and seconds.get(Stage.DECODING):
        speed = round(output_tokens / seconds[Stage.DECODING], 1)
    processed = sum(record.processed_tokens.values()) if record.processed_tokens else None
    return {
        "id": record.id,
        "client_request_id": record.given_id,
        "model": record.model,
        "other_models": [name for name in record.live_models.values() if name != record.model],
        "route": record.route,
        "client": _client_name(record),
        "age_seconds": round(record.age, 3),
        "stage": record.stage,
        "stage_seconds": {stage: round(spent, 3) for stage, spent in seconds.items()},
        "prompt_tokens": record.prompt_tokens,
        "processed_tokens": processed,
        "completion_tokens": output_tokens,
        "tokens_per_second": speed,
        "progress": record.amount._asdict() if record.amount else None,
    }


def _client_name(record: RequestRecord) -> str:
    """Its key's name, or its address with a tag that tells apart the clients behind one proxy."""
    if record.person:
        return record.person
    if record.client == LOCAL:
        return record.peer
    return f"{record.peer} #{record.client[:4]}"
