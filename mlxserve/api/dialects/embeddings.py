"""/v1/embeddings in OpenAI's shape, and /embeddings in that or in llama-server's."""

import array
import base64
from typing import Literal

from starlette.responses import Response

from mlxserve.api.dialects.models import ModelBody
from mlxserve.api.dialects.options import Count, Limit, Texts, positive, required, texts_or_tokens
from mlxserve.api.server.http import HttpCall, json_response
from mlxserve.protocol.encoding import EncodeRequest, EncodeResult
from mlxserve.router.router import Router


class EncodeBody(ModelBody, kw_only=True):
    """The truncation options that embedding and reranking both take."""

    truncate: bool | None = None
    # vLLM's extension: the length to truncate to, or -1 for the model's length.
    truncate_prompt_tokens: Limit | None = None

    def truncates(self) -> bool | None:
        if self.truncate_prompt_tokens:
            return True
        return self.truncate

    def max_tokens(self) -> int | None:
        return positive(self.truncate_prompt_tokens)


class EmbeddingsBody(EncodeBody, kw_only=True):
    """The body of /v1/embeddings. With `content` in the place of `input`, it is llama-server's."""

    input: Texts | None = None
    content: Texts | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = None
    prompt_name: str | None = None

    def request(self) -> EncodeRequest:
        if self.input is not None:
            where, inputs = "input", self.input
        elif self.content is not None:
            where, inputs = "content", self.content
        else:
            raise required("input")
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


async def embeddings(router: Router, call: HttpCall, body: EmbeddingsBody) -> Response:
    """Embed texts, in OpenAI's format."""
    return await _in_openai_shape(router, call, body)


async def unversioned_embeddings(router: Router, call: HttpCall, body: EmbeddingsBody) -> Response:
    """Embed texts: in llama-server's format for `content`, and in OpenAI's for `input`."""
    if body.content is None:
        return await _in_openai_shape(router, call, body)
    _, encoded = await _encode(router, call, body)
    return json_response(
        [{"index": index, "embedding": [floats(row)]} for index, row in enumerate(encoded.rows)]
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
