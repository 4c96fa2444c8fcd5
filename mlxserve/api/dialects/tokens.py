"""The routes that tokenize and count. None of them loads a model's weights."""

from typing import Any

from starlette.responses import Response

from mlxserve.api.dialects.models import ModelBody
from mlxserve.api.dialects.openai.bodies import ChatBody
from mlxserve.api.dialects.options import TokenId, unsupported
from mlxserve.api.server.http import HttpCall, json_response
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol import wire
from mlxserve.router.router import Router
from mlxserve.router.tasks.gate import require


class TokenizeBody(ModelBody, kw_only=True):
    """The body of /tokenize."""

    content: str
    add_special: bool = False
    with_pieces: bool = False
    parse_special: bool = True


class DetokenizeBody(ModelBody, kw_only=True):
    """The body of /detokenize."""

    tokens: list[TokenId]


async def tokenize(router: Router, call: HttpCall, body: TokenizeBody) -> Response:
    """Turn text into token ids."""
    if not body.parse_special:
        raise unsupported("parse_special", " as false")
    command = wire.Tokenize(body.content, body.add_special)
    answer = await router.workers.ask(await _text_model(router, body), command, wire.TokensResult)
    if not body.with_pieces:
        return json_response({"tokens": answer.tokens})
    pairs = zip(answer.tokens, answer.pieces, strict=True)
    return json_response(
        {"tokens": [{"id": id, "piece": _piece_json(piece)} for id, piece in pairs]}
    )


async def detokenize(router: Router, call: HttpCall, body: DetokenizeBody) -> Response:
    """Turn token ids into text."""
    answer = await router.workers.ask(
        await _text_model(router, body), wire.Detokenize(body.tokens), wire.TextResult
    )
    return json_response({"content": answer.text})


async def apply_template(router: Router, call: HttpCall, body: ChatBody) -> Response:
    """Render a chat with the model's template."""
    entry = await router.registry.find(body.model)
    return json_response(
        {"prompt": await router.generation.render(entry, await call.run(body.request))}
    )


async def input_tokens(router: Router, call: HttpCall, body: ChatBody) -> Response:
    """Count the tokens of a chat's prompt."""
    entry = await router.registry.find(body.model)
    count = await router.generation.count_tokens(entry, await call.run(body.request))
    return json_response({"input_tokens": count})


async def _text_model(router: Router, body: ModelBody) -> Entry:
    entry = await router.registry.find(body.model)
    require(entry, "chat", "embedding", "rerank")
    return entry


def _piece_json(piece: bytes) -> Any:
    """Return a token's text, or a list of its bytes if it is only part of a character."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
