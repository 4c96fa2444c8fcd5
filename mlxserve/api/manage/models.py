"""The routes that find, pull and delete models, as the page uses them."""

import asyncio
from dataclasses import asdict
from typing import Any

import msgspec
from starlette.responses import Response

from mlxserve.api.manage.rights import require_manager
from mlxserve.api.server.handlers import guarded_by
from mlxserve.api.server.http import HttpCall, json_response
from mlxserve.hub.catalog.suggestions import suggestions
from mlxserve.hub.download.pull_events import DrafterOffered, DrafterSkipped
from mlxserve.hub.names import require_hub_id
from mlxserve.hub.remove import disk_usage, preset_notes
from mlxserve.hub.search.found import DEFAULT_LIMIT
from mlxserve.router.hub_search import id_to_pull, search_hub
from mlxserve.router.library import Library, Pull
from mlxserve.router.router import Router


class NameBody(msgspec.Struct, forbid_unknown_fields=True):
    """A body that names a model. Any other field is refused, since none could be honoured."""

    model: str


class PullBody(NameBody):
    """The body of POST /models/pull."""

    # False declines the model's drafter. Left out, it is as the model's last pull chose.
    drafter: bool | None = None


class DeleteBody(NameBody):
    """The body of POST /models/delete."""

    dry_run: bool = False
    # True for only the unfinished download of this name, and False for the model.
    unfinished: bool | None = None
    # The folder that a dry run gave. If the name has come to mean another, nothing is deleted.
    folder: str | None = None


class SearchBody(msgspec.Struct, forbid_unknown_fields=True):
    """The body of POST /models/search."""

    # Words of a model's id, or an Ollama name or a GGUF repository to find conversions of.
    query: str
    limit: int = DEFAULT_LIMIT


def library_for(router: Router, call: HttpCall) -> Library:
    """The server's library, for a client that may change it."""
    require_manager(router, call)
    library: Library = call.app.state.library
    return library


async def suggest(router: Router, call: HttpCall) -> Response:
    """Suggest models that fit this machine's memory, and are not here yet."""
    catalog = await router.registry.rescan()
    fitting = suggestions(router.residency.memory_limit)
    return json_response({"data": [model for model in fitting if not catalog.find(model.id)]})


@guarded_by(require_manager)
async def search(router: Router, call: HttpCall, body: SearchBody) -> Response:
    """List the Hub's MLX models that match, and whether each fits this machine."""
    results = await search_hub(router, body.query, body.limit)
    catalog = await router.registry.rescan()
    data = [asdict(found) | {"on_disk": bool(catalog.find(found.id))} for found in results.models]
    return json_response({"data": data, "has_more": results.has_more, "warning": results.warning})


@guarded_by(require_manager)
async def preview(router: Router, call: HttpCall, body: NameBody) -> Response:
    """Say whether a model would run, and its size, before it is pulled."""
    library = library_for(router, call)
    verdict, drafter = await library.judge(await id_to_pull(router, body.model.strip()))
    entry, limit = verdict.entry, router.residency.memory_limit
    settings = entry.settings(router.config)
    content: dict[str, Any] = entry.facts(settings, limit) | {
        "model": verdict.name,
        "download_bytes": verdict.download_bytes,
        "memory_limit_bytes": limit,
        "drafter": _drafter(drafter) if drafter else None,
    }
    problem = entry.problem(settings, limit)
    if problem:
        content["problem"]["fatal"] = problem.is_fatal
    return json_response(content)


def _drafter(verdict: DrafterOffered | DrafterSkipped) -> dict[str, Any]:
    """The drafter that a pull would bring, or the `problem` that would keep it from coming."""
    if isinstance(verdict, DrafterSkipped):
        return {"model": verdict.name, "problem": verdict.reason}
    return {
        "model": verdict.name,
        "kind": verdict.kind,
        "size_bytes": verdict.size_bytes,
        "download_bytes": verdict.download_bytes,
        "memory_bytes": verdict.memory_bytes,
        "problem": None,
    }


@guarded_by(require_manager)
async def pull(router: Router, call: HttpCall, body: PullBody) -> Response:
    """Begin or resume a pull, which goes on after the reply."""
    library = library_for(router, call)
    started = await library.start(await id_to_pull(router, body.model.strip()), body.drafter)
    started.is_detached = True
    return json_response(_progress(started), 202)


async def pulls(router: Router, call: HttpCall) -> Response:
    """Get each pull's progress."""
    return json_response({"data": list(map(_progress, await library_for(router, call).pulls()))})


@guarded_by(require_manager)
async def cancel(router: Router, call: HttpCall, body: NameBody) -> Response:
    """Stop a pull, so that it can be resumed."""
    await library_for(router, call).cancel(require_hub_id(body.model.strip()))
    return json_response({"success": True})


@guarded_by(require_manager)
async def delete(router: Router, call: HttpCall, body: DeleteBody) -> Response:
    """Delete a model or, with `dry_run`, say what would be deleted."""
    library = library_for(router, call)
    removal = await library.plan(body.model, body.unfinished, body.folder)
    drafters = await library.drafter_effects(removal)
    content = {
        "model": removal.name,
        "unfinished": removal.is_download,
        "revisions": removal.revisions,
        "folder": str(removal.location.folder),
        "only_link": removal.is_link,
        "size_bytes": await asyncio.to_thread(sum, map(disk_usage, [removal, *drafters.removals])),
        "drafters": [drafter.name for drafter in drafters.removals],
        "notes": drafters.notes + preset_notes(removal, router.registry.catalog),
        "deleted": not body.dry_run,
    }
    if not body.dry_run:
        await library.delete(removal)
    return json_response(content)


def _progress(pull: Pull) -> dict[str, Any]:
    return {
        "model": pull.model or pull.name,
        "state": pull.state,
        "total_bytes": pull.total_bytes,
        "received_bytes": pull.received_bytes,
        "error": pull.error.message if pull.error and pull.state == "failed" else None,
        "warning": pull.warning,
    }
