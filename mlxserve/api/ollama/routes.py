"""Ollama's routes that run a model."""

import contextlib
import time
from collections.abc import AsyncGenerator, Iterator

from starlette.responses import Response
from starlette.types import ASGIApp

from mlxserve.api.answer import answer
from mlxserve.api.embeddings import floats
from mlxserve.api.http import Call, json_response
from mlxserve.api.ollama import bodies
from mlxserve.api.ollama.replies import ChatReplies, GenerateReplies, Replies, nanoseconds
from mlxserve.core.encoding import EncodeResult
from mlxserve.core.events import Event
from mlxserve.core.request import Request
from mlxserve.hub.entry import Entry
from mlxserve.router.router import Router


async def chat(router: Router, call: Call) -> ASGIApp:
    return await _generate(router, call.decoded(bodies.ChatBody), ChatReplies)


async def generate(router: Router, call: Call) -> ASGIApp:
    return await _generate(router, call.decoded(bodies.GenerateBody), GenerateReplies)


async def embed(router: Router, call: Call) -> Response:
    began, body = time.perf_counter(), call.decoded(bodies.EmbedBody)
    entry, encoded = await _encode(router, body)
    return json_response(
        {
            "model": body.model or entry.id,
            "embeddings": list(map(floats, encoded.rows)),
            "total_duration": nanoseconds(time.perf_counter() - began),
            "prompt_eval_count": encoded.tokens,
        }
    )


async def embeddings(router: Router, call: Call) -> Response:
    _, encoded = await _encode(router, call.decoded(bodies.EmbeddingsBody))
    return json_response({"embedding": floats(b"".join(encoded.rows))})


async def _generate(router: Router, body: bodies.Generating, shape: type[Replies]) -> ASGIApp:
    request = body.request()
    entry = await router.registry.find(body.model)
    writer = shape(body.model or entry.id)
    if request is None:
        done = writer.without_answer(await _load_or_unload(router, entry, body))
        return Response(writer.frame(done), media_type="application/json")
    return await answer(_events(router, entry, body, request), writer, body.stream is not False)


async def _events(
    router: Router, entry: Entry, body: bodies.Body, request: Request
) -> AsyncGenerator[Event, None]:
    with _kept_alive(router, entry, body):
        async with contextlib.aclosing(router.generation.generate(entry, request)) as events:
            async for event in events:
                yield event


async def _encode(
    router: Router, body: bodies.EmbedBody | bodies.EmbeddingsBody
) -> tuple[Entry, EncodeResult]:
    entry = await router.registry.find_for("embedding", body.model)
    if (request := body.request()) is None:
        await _load_or_unload(router, entry, body)
        return entry, EncodeResult([], 0)
    with _kept_alive(router, entry, body):
        return entry, await router.embedding.encode(entry, request)


async def _load_or_unload(router: Router, entry: Entry, body: bodies.Body) -> str:
    if body.sets_keep_alive and body.seconds_alive() == 0:
        await router.residency.unload(entry)
        return "unload"
    with _kept_alive(router, entry, body):
        await router.workers.load(entry)
    return "load"


@contextlib.contextmanager
def _kept_alive(router: Router, entry: Entry, body: bodies.Body) -> Iterator[None]:
    """Checked before the work, and set after it, when the model has a worker."""
    seconds = body.seconds_alive()
    try:
        yield
    finally:
        if body.sets_keep_alive:
            router.residency.set_idle_timeout(entry, seconds)
