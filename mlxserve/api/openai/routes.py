"""/v1/chat/completions and /v1/completions."""

from starlette.types import ASGIApp

from mlxserve.api.answer import answer
from mlxserve.api.http import Call
from mlxserve.api.openai.bodies import ChatBody, CompletionBody
from mlxserve.api.openai.replies import ChatReplies, CompletionReplies, Replies
from mlxserve.router.router import Router


async def chat_completions(router: Router, request: Call) -> ASGIApp:
    return await _complete(router, request.decoded(ChatBody), ChatReplies)


async def completions(router: Router, request: Call) -> ASGIApp:
    body = request.decoded(CompletionBody)
    return await _complete(router, body, CompletionReplies)


async def _complete(
    router: Router, body: ChatBody | CompletionBody, shape: type[Replies]
) -> ASGIApp:
    request = body.request()
    entry = await router.registry.find(body.model)
    with_usage = bool(body.stream_options and body.stream_options.include_usage)
    events = router.generation.generate(entry, request)
    return await answer(events, shape(entry.id, request, with_usage), bool(body.stream))
