"""Ollama's routes that run a model."""

import contextlib
from collections.abc import AsyncGenerator, Iterator

from starlette.responses import Response
from starlette.types import ASGIApp

from mlxserve.api.dialects.answer import answer
from mlxserve.api.dialects.embeddings import floats
from mlxserve.api.dialects.ollama import bodies
from mlxserve.api.dialects.ollama.replies import (
    OllamaChatWriter,
    OllamaGenerateWriter,
    OllamaWriter,
    nanoseconds,
)
from mlxserve.api.manage.rights import require_unloader, unloads_models
from mlxserve.api.server.http import HttpCall, json_response
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.encoding import EncodeResult
from mlxserve.protocol.events import Event
from mlxserve.protocol.notices import notify
from mlxserve.protocol.request import Request
from mlxserve.protocol.stages import Stage
from mlxserve.router.record import current_record
from mlxserve.router.router import Router


async def chat(router: Router, call: HttpCall, body: bodies.OllamaChatBody) -> ASGIApp:
    """Complete a chat, in Ollama's format."""
    return await _generate(router, call, body, OllamaChatWriter)


async def generate(router: Router, call: HttpCall, body: bodies.OllamaGenerateBody) -> ASGIApp:
    """Answer a prompt, in Ollama's format."""
    return await _generate(router, call, body, OllamaGenerateWriter)


async def embed(router: Router, call: HttpCall, body: bodies.OllamaEmbedBody) -> Response:
    """Embed texts, in Ollama's format."""
    entry, encoded = await _encode(router, call, body)
    seconds = current_record().seconds()
    return json_response(
        {
            "model": body.model or entry.id,
            "embeddings": list(map(floats, encoded.rows)),
            "total_duration": nanoseconds(sum(seconds.values())),
            "load_duration": nanoseconds(seconds.get(Stage.LOADING, 0.0)),
            "prompt_eval_count": encoded.tokens,
        }
    )


async def embeddings(router: Router, call: HttpCall, body: bodies.OllamaEmbeddingsBody) -> Response:
    """Embed one text, in Ollama's older format."""
    _, encoded = await _encode(router, call, body)
    return json_response({"embedding": floats(b"".join(encoded.rows))})


async def _generate(
    router: Router,
    call: HttpCall,
    body: bodies.OllamaGenerationBody,
    writer_type: type[OllamaWriter],
) -> ASGIApp:
    request = await call.run(body.request)
    entry = await router.registry.find(body.model)
    writer = writer_type(body.model or entry.id, request)
    if request is None:
        done = writer.without_answer(await _load_or_unload(router, call, entry, body))
        return Response(writer.frame(done), media_type="application/json")
    return await answer(
        _events(router, call, entry, body, request), writer, body.stream is not False
    )


async def _events(
    router: Router, call: HttpCall, entry: Entry, body: bodies.OllamaBody, request: Request
) -> AsyncGenerator[Event, None]:
    with _kept_alive(router, call, entry, body):
        async with contextlib.aclosing(router.generation.generate(entry, request)) as events:
            async for event in events:
                yield event


async def _encode(
    router: Router, call: HttpCall, body: bodies.OllamaEmbedBody | bodies.OllamaEmbeddingsBody
) -> tuple[Entry, EncodeResult]:
    entry = await router.registry.find_for("embedding", body.model)
    request = await call.run(body.request)
    if request is None:
        await _load_or_unload(router, call, entry, body)
        return entry, EncodeResult([], 0)
    with _kept_alive(router, call, entry, body):
        return entry, await router.embedding.encode(entry, request)


async def _load_or_unload(
    router: Router, call: HttpCall, entry: Entry, body: bodies.OllamaBody
) -> str:
    """Handle a request with no input, and return its `done_reason`."""
    if body.sets_keep_alive and body.keep_alive_seconds() == 0:
        require_unloader(router, call)
        await router.residency.unload(entry)
        return "unload"
    with _kept_alive(router, call, entry, body):
        await router.workers.load(entry)
    return "load"


@contextlib.contextmanager
def _kept_alive(
    router: Router, call: HttpCall, entry: Entry, body: bodies.OllamaBody
) -> Iterator[None]:
    """Validate `keep_alive` before the block, and apply it after, when the model has a worker."""
    seconds = body.keep_alive_seconds()
    applies = body.sets_keep_alive and unloads_models(call)
    if body.sets_keep_alive and not applies:
        notify(
            "ignored `keep_alive`: a person's key may not say when a model unloads", "keep_alive"
        )
    try:
        yield
    finally:
        if applies:
            router.residency.set_idle_timeout(entry, seconds)
