"""/completion and /infill."""

from starlette.types import ASGIApp

from mlxserve.api.dialects.answer import answer
from mlxserve.api.dialects.llama_server.bodies import InfillBody, LlamaBody, LlamaCompletionBody
from mlxserve.api.dialects.llama_server.replies import LlamaWriter
from mlxserve.api.server.http import HttpCall
from mlxserve.router.router import Router


async def completion(router: Router, call: HttpCall, body: LlamaCompletionBody) -> ASGIApp:
    """Continue a text, in llama-server's format."""
    return await _complete(router, call, body)


async def infill(router: Router, call: HttpCall, body: InfillBody) -> ASGIApp:
    """Fill in the text between a prefix and a suffix."""
    return await _complete(router, call, body)


async def _complete(router: Router, call: HttpCall, body: LlamaBody) -> ASGIApp:
    request = await call.run(body.request)
    entry = await router.registry.find(body.model)
    events = router.generation.generate(entry, request, bool(body.return_progress))
    return await answer(events, LlamaWriter(entry.id, body.response_fields), bool(body.stream))
