"""Reranking: /v1/rerank in Jina's shape or in TEI's, and Cohere's /v2/rerank."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from starlette.responses import Response

from mlxserve.api.dialects.answer import new_id
from mlxserve.api.dialects.embeddings import EncodeBody, floats, usage
from mlxserve.api.dialects.options import Count, required, unsupported
from mlxserve.api.server.http import HttpCall, json_response
from mlxserve.protocol.encoding import EncodeRequest
from mlxserve.router.router import Router


class Document(Struct):
    """A document to rerank, given as an object."""

    text: str


class RerankBody(EncodeBody, kw_only=True):
    """The body of /v1/rerank. With `texts` in the place of `documents`, it is TEI's."""

    query: str
    documents: list[str | Document] | None = None
    top_n: Count | None = None
    return_documents: bool | None = None
    instruction: str | None = None
    texts: list[str] | None = None
    return_text: bool | None = None
    raw_scores: bool | None = None
    truncation_direction: str | None = None

    def request(self) -> EncodeRequest:
        request = EncodeRequest(
            inputs=[item if isinstance(item, str) else item.text for item in self.documents or []],
            where="documents",
            query=self.query,
            instruction=self.instruction,
            truncate=self.truncates(),
            max_tokens=self.max_tokens(),
        )
        if self.documents is not None:
            return request
        if self.texts is None:
            raise required("documents")
        if self.truncate and (self.truncation_direction or "right").lower() != "right":
            raise unsupported("truncation_direction", ": only `right` is")
        return replace(request, inputs=[*self.texts], where="texts", sigmoid=not self.raw_scores)


class CohereRerankBody(RerankBody, kw_only=True):
    """The body of /v2/rerank, which truncates unasked, and gives scores from 0 to 1."""

    max_tokens_per_doc: Count | None = None
    relevant_spans: Any = None

    def request(self) -> EncodeRequest:
        if self.relevant_spans:
            raise unsupported("relevant_spans")
        return replace(
            super().request(),
            truncate=self.truncate is not False,
            max_document_tokens=self.max_tokens_per_doc,
            sigmoid=True,
        )


async def rerank(router: Router, call: HttpCall, body: RerankBody) -> Response:
    """Rank documents: in Jina's format for `documents`, and in TEI's for `texts`."""
    reply = await _rank(router, call, body)
    if body.documents is not None or body.texts is None:
        return json_response(reply)
    ranked = []
    for result in reply["results"]:
        entry = {"index": result["index"], "score": result["relevance_score"]}
        if body.return_text:
            entry["text"] = body.texts[result["index"]]
        ranked.append(entry)
    return json_response(ranked)


async def cohere_rerank(router: Router, call: HttpCall, body: CohereRerankBody) -> Response:
    """Rank documents, in Cohere's format."""
    reply = await _rank(router, call, body)
    tokens = {"input_tokens": reply["usage"]["prompt_tokens"]}
    meta = {"api_version": {"version": "2"}, "tokens": tokens}
    return json_response({"id": new_id(""), "results": reply["results"], "meta": meta})


async def _rank(router: Router, call: HttpCall, body: RerankBody) -> dict[str, Any]:
    """Score the documents, and return Jina's reply."""
    request = await call.run(body.request)
    entry = await router.registry.find_for("rerank", body.model)
    encoded = await router.embedding.encode(entry, request)
    scores = [floats(row)[0] for row in encoded.rows]
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
    results = []
    for index in best:
        result: dict[str, Any] = {"index": index, "relevance_score": scores[index]}
        if body.return_documents:
            result["document"] = {"text": request.inputs[index]}
        results.append(result)
    return {"object": "list", "model": entry.id, "results": results, "usage": usage(encoded)}
