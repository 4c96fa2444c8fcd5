"""The handlers of /v1/messages and its token count."""

from starlette.types import ASGIApp

from mlxserve.api.dialects.answer import answer
from mlxserve.api.dialects.anthropic.bodies import MessagesBody
from mlxserve.api.dialects.anthropic.replies import MessageWriter
from mlxserve.api.server.http import HttpCall, json_response
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.request import Request
from mlxserve.router.router import Router
from mlxserve.router.tasks.defaults import decides_reasoning


async def messages(router: Router, call: HttpCall, body: MessagesBody) -> ASGIApp:
    """Create a message, in Anthropic's format."""
    entry, request = await _translate(router, call, body)
    events = router.generation.generate(entry, request)
    return await answer(events, MessageWriter(entry.id), bool(body.stream))


async def count_tokens(router: Router, call: HttpCall, body: MessagesBody) -> ASGIApp:
    """Count the tokens of a message's prompt."""
    entry, request = await _translate(router, call, body)
    return json_response({"input_tokens": await router.generation.count_tokens(entry, request)})


async def _translate(router: Router, call: HttpCall, body: MessagesBody) -> tuple[Entry, Request]:
    entry = await router.registry.find(body.model)
    has_default = decides_reasoning(entry.settings(router.config))
    return entry, await call.run(lambda: body.request(has_default))
