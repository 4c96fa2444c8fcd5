"""/v1/chat/completions and /v1/completions."""

import contextlib
from collections.abc import AsyncGenerator

from starlette.types import ASGIApp

from mlxserve.api import sse
from mlxserve.api.http import Call, json_response
from mlxserve.api.openai.bodies import ChatBody, CompletionBody, read_body
from mlxserve.api.openai.replies import ChatReplies, CompletionReplies, Replies
from mlxserve.core.events import Event, collect
from mlxserve.router.router import Router


async def chat_completions(router: Router, request: Call) -> ASGIApp:
    return await _complete(router, read_body(request.content, ChatBody), ChatReplies)


async def completions(router: Router, request: Call) -> ASGIApp:
    body = read_body(request.content, CompletionBody)
    return await _complete(router, body, CompletionReplies)


async def _complete(
    router: Router, body: ChatBody | CompletionBody, shape: type[Replies]
) -> ASGIApp:
    request = body.request()
    entry = await router.find(body.model)
    with_usage = bool(body.stream_options and body.stream_options.include_usage)
    replies = shape(entry.id, request, with_usage)
    events = router.generate(entry, request)
    if body.stream:
        return sse.EventStream(_frames(events, replies))
    async with contextlib.aclosing(events):
        return json_response(replies.whole(*await collect(events)))


async def _frames(
    events: AsyncGenerator[Event, None], replies: Replies
) -> AsyncGenerator[bytes, None]:
    async with contextlib.aclosing(events):
        async for event in events:
            for chunk in replies.chunks(event):
                yield sse.data(chunk)
    yield b"data: [DONE]\n\n"
