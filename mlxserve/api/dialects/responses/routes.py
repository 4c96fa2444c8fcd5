"""The handlers of /v1/responses."""

from collections.abc import AsyncGenerator
from typing import Annotated, Literal

from msgspec import Meta, Struct
from starlette.types import ASGIApp

from mlxserve.api.dialects.answer import Json, answer, collect, page_ends
from mlxserve.api.dialects.responses.bodies import ResponsesBody
from mlxserve.api.dialects.responses.compaction import CompactionWriter, retained, summary_request
from mlxserve.api.dialects.responses.items import InputItem
from mlxserve.api.dialects.responses.replies import ResponseWriter
from mlxserve.api.dialects.responses.store import ResponseStore
from mlxserve.api.dialects.responses.stream import replay
from mlxserve.api.dialects.responses.tools import Toolset
from mlxserve.api.server import sse
from mlxserve.api.server.http import HttpCall, json_response
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.errors import Fault, field_error
from mlxserve.protocol.request import Request
from mlxserve.router.router import Router
from mlxserve.router.tasks.truncation import truncated


class RetrievalQuery(Struct):
    """The query of GET /v1/responses/ID."""

    stream: bool = False
    starting_after: int = -1


class ItemsQuery(Struct):
    """The query of GET /v1/responses/ID/input_items."""

    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


async def create(router: Router, call: HttpCall, body: ResponsesBody) -> ASGIApp:
    """Create a response, in OpenAI's format."""
    store = _store(call)
    items = store.conversation(body)
    compacts = bool(body.items) and items[-1].kind == "compaction_trigger"
    entry, request, tools = await _translate(router, call, body, items, compacts)

    def keep(response: Json) -> None:
        if body.store is not False:
            # What follows a compaction goes on from its summary alone.
            store.add([] if compacts else items, response)

    writer_type = CompactionWriter if compacts else ResponseWriter
    writer = writer_type(entry.id, body.echo(), tools, keep)
    events = router.generation.generate(entry, request, bool(body.return_progress))
    return await answer(events, writer, bool(body.stream))


async def compact(router: Router, call: HttpCall, body: ResponsesBody) -> ASGIApp:
    """Have the model summarise a conversation."""
    items = _store(call).conversation(body)
    entry, request, tools = await _translate(router, call, body, items, compacts=True)
    writer = CompactionWriter(entry.id, {}, tools, lambda _: None)
    await collect(router.generation.generate(entry, request), writer)
    response = writer.whole()
    kept = retained(items, await router.generation.context_length(entry))
    fields = {name: response[name] for name in ("id", "created_at", "usage")}
    return json_response(
        fields | {"object": "response.compaction", "output": kept + response["output"]}
    )


async def input_tokens(router: Router, call: HttpCall, body: ResponsesBody) -> ASGIApp:
    """Count the tokens of a response's prompt."""
    entry, request, _ = await _translate(router, call, body, _store(call).conversation(body))
    count = await router.generation.count_tokens(entry, request)
    return json_response({"object": "response.input_tokens", "input_tokens": count})


async def retrieve(router: Router, call: HttpCall, query: RetrievalQuery) -> ASGIApp:
    """Get a stored response, whole or as a stream."""
    response = _store(call).response(call.path_params["id"])
    if not query.stream:
        return json_response(response)

    async def frames() -> AsyncGenerator[bytes, None]:
        first = max(query.starting_after + 1, 0)
        yield b"".join(map(sse.typed, replay(response)[first:]))

    return sse.EventStream(frames())


async def input_items(router: Router, call: HttpCall, query: ItemsQuery) -> ASGIApp:
    """List the items that a stored response answered."""
    items = _store(call).input_items(call.path_params["id"])
    if query.order == "desc":
        items.reverse()
    ids = [item.id for item in items]
    if query.after and query.after not in ids:
        raise field_error("after", f": no item is {query.after[:200]!r}", Fault.NOT_FOUND)
    rest = items
    if query.after:
        rest = items[ids.index(query.after) + 1 :]
    page = [item.listed() for item in rest[: query.limit]]
    return json_response({"object": "list", "data": page} | page_ends(page, len(rest) > len(page)))


async def delete(router: Router, call: HttpCall) -> ASGIApp:
    """Delete a stored response."""
    name = call.path_params["id"]
    _store(call).delete(name)
    return json_response({"id": name, "object": "response", "deleted": True})


async def _translate(
    router: Router,
    call: HttpCall,
    body: ResponsesBody,
    items: list[InputItem],
    compacts: bool = False,
) -> tuple[Entry, Request, Toolset]:
    """Find the model, and make the request for a reply to the items, or for their summary."""
    conversation = await call.run(lambda: body.translated(items))
    request = await call.run(lambda: body.request(conversation))
    entry = await router.registry.find(body.model)
    if compacts:
        request = summary_request(request, await router.generation.context_length(entry))
        request = await truncated(router.generation, entry, request, request.max_tokens or 1)
    elif body.truncation == "auto":
        request = await truncated(router.generation, entry, request)
    return entry, request, conversation.tools


def _store(call: HttpCall) -> ResponseStore:
    store: ResponseStore = call.app.state.responses
    return store
