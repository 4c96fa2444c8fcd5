"""/v1/messages."""

from starlette.types import ASGIApp

from mlxserve.api.answer import answer
from mlxserve.api.anthropic.bodies import MessagesBody
from mlxserve.api.anthropic.replies import MessageWriter
from mlxserve.api.http import Call, json_response
from mlxserve.router.router import Router


async def messages(router: Router, call: Call) -> ASGIApp:
    body = call.decoded(MessagesBody)
    request = body.request()
    entry = await router.registry.find(body.model)
    return await answer(
        router.generation.generate(entry, request), MessageWriter(entry.id), bool(body.stream)
    )


async def count_tokens(router: Router, call: Call) -> ASGIApp:
    body = call.decoded(MessagesBody)
    count = await router.generation.count_tokens(
        await router.registry.find(body.model), body.request()
    )
    return json_response({"input_tokens": count})
