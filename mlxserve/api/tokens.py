"""The routes that tokenize and count. None of them loads a model's weights."""

from typing import Any

from starlette.responses import Response

from mlxserve.api.http import Call, json_response
from mlxserve.api.models import Named
from mlxserve.api.openai.bodies import ChatBody
from mlxserve.api.options import TokenId, unsupported
from mlxserve.core import wire
from mlxserve.hub.entry import Entry
from mlxserve.router.gate import require
from mlxserve.router.router import Router


class TokenizeBody(Named, kw_only=True):
    content: str
    add_special: bool = False
    with_pieces: bool = False
    parse_special: bool = True


class DetokenizeBody(Named, kw_only=True):
    tokens: list[TokenId]


async def tokenize(router: Router, request: Call) -> Response:
    body = request.decoded(TokenizeBody)
    if not body.parse_special:
        raise unsupported("parse_special", " as false")
    command = wire.Tokenize(body.content, body.add_special)
    answer = await router.workers.ask(await _text_model(router, body), command, wire.TokensResult)
    if not body.with_pieces:
        return json_response({"tokens": answer.tokens})
    pairs = zip(answer.tokens, answer.pieces, strict=True)
    return json_response({"tokens": [{"id": id, "piece": _show(piece)} for id, piece in pairs]})


async def detokenize(router: Router, request: Call) -> Response:
    body = request.decoded(DetokenizeBody)
    answer = await router.workers.ask(
        await _text_model(router, body), wire.Detokenize(body.tokens), wire.TextResult
    )
    return json_response({"content": answer.text})


async def apply_template(router: Router, request: Call) -> Response:
    body = request.decoded(ChatBody)
    return json_response(
        {
            "prompt": await router.generation.render(
                await router.registry.find(body.model), body.request()
            )
        }
    )


async def input_tokens(router: Router, request: Call) -> Response:
    body = request.decoded(ChatBody)
    count = await router.generation.count_tokens(
        await router.registry.find(body.model), body.request()
    )
    return json_response({"input_tokens": count})


async def _text_model(router: Router, body: Named) -> Entry:
    entry = await router.registry.find(body.model)
    require(entry, "chat", "embedding", "rerank")
    return entry


def _show(piece: bytes) -> Any:
    """Part of a character is shown as a list of its bytes."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
