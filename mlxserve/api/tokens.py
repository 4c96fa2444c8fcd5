"""llama-server's tokenizer routes. None of them loads a model's weights."""

from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from mlxserve.api.http import decode, json_response
from mlxserve.api.models import Named
from mlxserve.api.openai.bodies import ChatBody, TokenId, read_body
from mlxserve.core import wire
from mlxserve.router.router import Router


class TokenizeBody(Named, kw_only=True):
    content: str
    add_special: bool = False
    with_pieces: bool = False


class DetokenizeBody(Named, kw_only=True):
    tokens: list[TokenId]


async def tokenize(router: Router, request: HttpRequest) -> Response:
    body = decode(await request.body(), TokenizeBody)
    command = wire.Tokenize(body.content, body.add_special)
    answer = await router.ask(await router.find(body.model), command, wire.Tokens)
    if not body.with_pieces:
        return json_response({"tokens": answer.tokens})
    pairs = zip(answer.tokens, answer.pieces, strict=True)
    return json_response({"tokens": [{"id": id, "piece": _show(piece)} for id, piece in pairs]})


async def detokenize(router: Router, request: HttpRequest) -> Response:
    body = decode(await request.body(), DetokenizeBody)
    answer = await router.ask(
        await router.find(body.model), wire.Detokenize(body.tokens), wire.Text
    )
    return json_response({"content": answer.text})


async def apply_template(router: Router, request: HttpRequest) -> Response:
    body = read_body(await request.body(), ChatBody)
    command = wire.Render(body.chat_prompt())
    answer = await router.ask(await router.find(body.model), command, wire.Text)
    return json_response({"prompt": answer.text})


def _show(piece: bytes) -> Any:
    """Part of a character is shown as a list of its bytes."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
