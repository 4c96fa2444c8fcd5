"""/v1/embeddings in OpenAI's shape, and /embeddings in that or in llama-server's."""

import array
import base64
from typing import Literal

from starlette.responses import Response

from mlxserve.api.dialects.models import ModelBody
from mlxserve.api.dialects.options import Count, Limit, Texts, required, texts_or_tokens
from mlxserve.api.server.http import HttpCall, json_response
from mlxserve.protocol.encoding import EncodeRequest, EncodeResult
from mlxserve.router.router import Router


class EncodeBody(ModelBody, kw_only=True):
    """The truncation options that embedding and reranking both take."""

    truncate: bool | None = None
    # vLLM's extension: the length to truncate to, or -1 for the model's length.
    truncate_prompt_tokens: Limit | None = None

    def truncates(self) -> bool | None:
        return bool(self.truncate_prompt_tokens) or self.truncate

    def max_tokens(self) -> int | None:
        return max(self.truncate_prompt_tokens or 0, 0) or None


class EmbeddingsBody(EncodeBody, kw_only=True):
    """The body of /v1/embeddings. With `content` in the place of `input`, it is llama-server's."""

    input: Texts | None = None
    content: Texts | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = None
    prompt_name: str | None = None

    def request(self) -> EncodeRequest:
        where = "input" if self.input is not None or self.content is None else "content"
        if (inputs := getattr(self, where)) is None:
            raise required(where)
        return EncodeRequest(
            inputs=texts_or_tokens(inputs, where),
            where=where,
            prompt_name=self.prompt_name,
            truncate=self.truncates(),
            max_tokens=self.max_tokens(),
            dimensions=self.dimensions,
        )


def floats(row: bytes) -> list[float]:
    """Unpack a row of float32 values."""
    return array.array("f", row).tolist()


def usage(encoded: EncodeResult) -> dict[str, int]:
    return {"prompt_tokens": encoded.tokens, "total_tokens": encoded.tokens}


async def embeddings(router: Router, call: HttpCall) -> Response:
    return await _in_openai_shape(router, call, await call.decoded(EmbeddingsBody))


async def unversioned_embeddings(router: Router, call: HttpCall) -> Response:
    """/embeddings. llama-server's clients send `content`, and OpenAI's come here without /v1."""
    body = await call.decoded(EmbeddingsBody)
    if body.content is None:
        return await _in_openai_shape(router, call, body)
    rows = (await _encode(router, call, body))[1].rows
    return json_response(
        [{"index": index, "embedding": [floats(row)]} for index, row in enumerate(rows)]
    )


async def _encode(router: Router, call: HttpCall, body: EmbeddingsBody) -> tuple[str, EncodeResult]:
    request = await call.run(body.request)
    entry = await router.registry.find_for("embedding", body.model)
    return entry.id, await router.embedding.encode(entry, request)


async def _in_openai_shape(router: Router, call: HttpCall, body: EmbeddingsBody) -> Response:
    model, encoded = await _encode(router, call, body)
    serialize = _base64 if body.encoding_format == "base64" else floats
    data = [
        {"object": "embedding", "index": index, "embedding": serialize(row)}
        for index, row in enumerate(encoded.rows)
    ]
    return json_response({"object": "list", "model": model, "data": data, "usage": usage(encoded)})


def _base64(row: bytes) -> str:
    return base64.b64encode(row).decode()
