"""The handlers of /v1/messages and its token count."""

from starlette.types import ASGIApp

from mlxserve.api.answer import answer
from mlxserve.api.anthropic.bodies import MessagesBody
from mlxserve.api.anthropic.replies import MessageWriter
from mlxserve.api.http import HttpCall, json_response
from mlxserve.router.router import Router


async def messages(router: Router, call: HttpCall) -> ASGIApp:
    body = call.decoded(MessagesBody)
    request = body.request()
    entry = await router.registry.find(body.model)
    events = router.generation.generate(entry, request)
    return await answer(events, MessageWriter(entry.id), bool(body.stream))


async def count_tokens(router: Router, call: HttpCall) -> ASGIApp:
    body = call.decoded(MessagesBody)
    entry = await router.registry.find(body.model)
    count = await router.generation.count_tokens(entry, body.request())
    return json_response({"input_tokens": count})
