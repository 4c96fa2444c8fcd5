"""Ollama's /api/pull and /api/delete, which change the disk only for a client that may manage."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncGenerator

import msgspec
from starlette.responses import Response
from starlette.types import ASGIApp

from mlxserve.api.dialects.answer import Json
from mlxserve.api.dialects.ollama.models import ShowBody
from mlxserve.api.dialects.ollama.replies import error_body
from mlxserve.api.manage.models import library_for
from mlxserve.api.manage.presets import editor_for
from mlxserve.api.manage.rights import how_to_manage, managers_only, manages_models
from mlxserve.api.server import sse
from mlxserve.api.server.handlers import guarded_by
from mlxserve.api.server.http import HttpCall
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.names import hub_id, spellings
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.router.hub_search import id_to_pull
from mlxserve.router.library import Library, Pull
from mlxserve.router.router import Router

_PROGRESS_SECONDS = 0.2
_SUCCESS = {"status": "success"}


class PullBody(ShowBody, kw_only=True):
    """The body of /api/pull."""

    stream: bool | None = None


async def pull(router: Router, call: HttpCall, body: PullBody) -> ASGIApp:
    """Download a model, and stream the progress.

    It succeeds for a model that is served, even if that cannot be updated, since many programs
    pull their model at every start, and stop if that fails.
    """
    name = spellings(body.model or body.name or "")[-1]
    served: Entry | None = None
    try:
        served = await router.registry.find(name)
    except ServeError as error:
        if not manages_models(router, call):
            # `ollama run` pulls a name that is not found, and shows only this.
            message = f"to fetch a model, use `mlxserve pull`, or {how_to_manage()}: {error}"
            raise ServeError(message, Fault.UNSUPPORTED) from None
    if served and not (manages_models(router, call) and await _is_updatable(router, name)):
        return Response(_line(_SUCCESS), media_type="application/json")
    library = library_for(router, call)
    lines = _follow(library, await id_to_pull(router, name), is_served=bool(served))
    if body.stream is not False:
        return sse.EventStream(
            lines, lambda error: _line(error_body(error)), b"application/x-ndjson"
        )
    async with contextlib.aclosing(lines):
        async for _ in lines:
            pass
    return Response(_line(_SUCCESS), media_type="application/json")


@guarded_by(managers_only("to remove a model, use `mlxserve rm`, or", Fault.UNSUPPORTED))
async def delete(router: Router, call: HttpCall, body: ShowBody) -> Response:
    """Delete a model or a preset. If both have the name, it is the preset that goes."""
    name = body.model or body.name or ""
    editor = editor_for(router, call)
    preset = editor.find(name)
    if preset:
        await editor.delete(preset)
    else:
        library = library_for(router, call)
        await library.delete(await library.plan(name, unfinished=False))
    return Response()


async def _is_updatable(router: Router, name: str) -> bool:
    """Whether a name is of a model in a Hub cache. Pulling any other would make a second copy."""
    locations = (await router.registry.rescan()).locations_named(hub_id(name) or "")
    return any(location.in_hub for location in locations)


async def _follow(library: Library, name: str, is_served: bool) -> AsyncGenerator[bytes, None]:
    """Stream a pull's progress. As in Ollama, it stops when its last client leaves."""
    pull = await library.start(name)
    assert pull.task
    pull.followers += 1
    try:
        yield _line({"status": "pulling manifest"})
        while pull.is_active:
            await asyncio.wait([pull.task], timeout=_PROGRESS_SECONDS)
            yield _line(_progress(pull))
    finally:
        pull.followers -= 1
        if not pull.followers and not pull.is_detached:
            pull.is_cancelled = True
    if pull.error and not (is_served and pull.state == "failed"):
        raise ServeError(pull.error.message, pull.error.fault)
    if pull.error:
        yield _line({"status": f"keeping the copy on disk: {pull.error}"})
    yield _line(_SUCCESS)


def _progress(pull: Pull) -> Json:
    if not pull.total_bytes:
        if pull.state == "waiting":
            return {"status": "waiting for another pull"}
        return {"status": "pulling manifest"}
    # Clients draw a bar for each digest, so one stands for the whole download.
    digest = hashlib.sha256(pull.name.encode()).hexdigest()
    return {
        "status": f"pulling {digest[:12]}",
        "digest": f"sha256:{digest}",
        "total": pull.total_bytes,
        "completed": pull.received_bytes,
    }


def _line(content: Json) -> bytes:
    return msgspec.json.encode(content) + b"\n"
