"""/v1/chat/completions and /v1/completions."""

from starlette.types import ASGIApp

from mlxserve.api.dialects.answer import answer
from mlxserve.api.dialects.openai.bodies import ChatBody, CompletionBody
from mlxserve.api.dialects.openai.replies import (
    ChatCompletionWriter,
    OpenAIWriter,
    TextCompletionWriter,
)
from mlxserve.api.server.http import HttpCall
from mlxserve.router.router import Router


async def chat_completions(router: Router, call: HttpCall, body: ChatBody) -> ASGIApp:
    """Complete a chat, in OpenAI's format."""
    return await _complete(router, call, body, ChatCompletionWriter)


async def completions(router: Router, call: HttpCall, body: CompletionBody) -> ASGIApp:
    """Continue a text, in OpenAI's format."""
    return await _complete(router, call, body, TextCompletionWriter)


async def _complete(
    router: Router, call: HttpCall, body: ChatBody | CompletionBody, writer_type: type[OpenAIWriter]
) -> ASGIApp:
    request = await call.run(body.request)
    entry = await router.registry.find(body.model)
    # This checks `n` against its limit, so it comes before the writer builds that many choices.
    events = router.generation.generate(entry, request, bool(body.return_progress))
    writer = writer_type(entry.id, request, body.reply_options())
    return await answer(events, writer, bool(body.stream))
