"""/v1/embeddings in OpenAI's shape, and /v1/rerank in Jina's."""

import array
import base64
from typing import Literal

from msgspec import Struct
from starlette.responses import Response

from mlxserve.api.http import HttpCall, json_response
from mlxserve.api.models import ModelBody
from mlxserve.api.options import Count, Limit, Texts, texts_or_tokens
from mlxserve.core.encoding import EncodeRequest
from mlxserve.router.router import Router


class _EncodeBody(ModelBody, kw_only=True):
    """The truncation options that both routes take."""

    truncate: bool | None = None
    # vLLM's extension: the length to truncate to, or -1 for the model's length.
    truncate_prompt_tokens: Limit | None = None

    def truncates(self) -> bool:
        return bool(self.truncate or self.truncate_prompt_tokens)

    def max_tokens(self) -> int | None:
        return max(self.truncate_prompt_tokens or 0, 0) or None


class EmbeddingsBody(_EncodeBody, kw_only=True):
    """The body of /v1/embeddings."""

    input: Texts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = None
    prompt_name: str | None = None

    def request(self) -> EncodeRequest:
        return EncodeRequest(
            inputs=texts_or_tokens(self.input, "input"),
            prompt_name=self.prompt_name,
            truncate=self.truncates(),
            max_tokens=self.max_tokens(),
            dimensions=self.dimensions,
        )


class Document(Struct):
    """A document to rerank, given as an object."""

    text: str


class RerankBody(_EncodeBody, kw_only=True):
    """The body of /v1/rerank."""

    query: str
    documents: list[str | Document]
    top_n: Count | None = None
    return_documents: bool | None = None
    instruction: str | None = None

    def request(self) -> EncodeRequest:
        return EncodeRequest(
            inputs=[
                document if isinstance(document, str) else document.text
                for document in self.documents
            ],
            where="documents",
            query=self.query,
            instruction=self.instruction,
            truncate=self.truncates(),
            max_tokens=self.max_tokens(),
        )


def floats(row: bytes) -> list[float]:
    """Unpack a row of float32 values."""
    return array.array("f", row).tolist()


async def embeddings(router: Router, call: HttpCall) -> Response:
    body = call.decoded(EmbeddingsBody)
    request = body.request()
    entry = await router.registry.find_for("embedding", body.model)
    encoded = await router.embedding.encode(entry, request)
    serialize = _base64 if body.encoding_format == "base64" else floats
    data = [
        {"object": "embedding", "index": index, "embedding": serialize(row)}
        for index, row in enumerate(encoded.rows)
    ]
    usage = _usage(encoded.tokens)
    return json_response({"object": "list", "model": entry.id, "data": data, "usage": usage})


async def rerank(router: Router, call: HttpCall) -> Response:
    body = call.decoded(RerankBody)
    request = body.request()
    entry = await router.registry.find_for("rerank", body.model)
    encoded = await router.embedding.encode(entry, request)
    scores = [floats(row)[0] for row in encoded.rows]
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": request.inputs[index]}} if body.return_documents else {})
        for index in best
    ]
    usage = _usage(encoded.tokens)
    return json_response({"object": "list", "model": entry.id, "results": results, "usage": usage})


def _base64(row: bytes) -> str:
    return base64.b64encode(row).decode()


def _usage(tokens: int) -> dict[str, int]:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
