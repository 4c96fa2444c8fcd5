"""The dialect-neutral request to an embedding model or a reranker, and its result."""

from msgspec import Struct


class EncodeRequest(Struct, frozen=True, kw_only=True, tag=True):
    """Asks for each input's embedding or, given a query, for its relevance to the query."""

    inputs: list[str | list[int]]
    # The inputs' field in the request, for error messages.
    where: str = "input"
    query: str | None = None
    # The ranking criterion, for a reranker that takes instructions.
    instruction: str | None = None
    # Which of the checkpoint's own prompts goes before each input.
    prompt_name: str | None = None
    # None leaves it to the model's settings.
    truncate: bool | None = None
    # The length to truncate to, if less than the model's maximum.
    max_tokens: int | None = None
    # The length to truncate each document to, before the query is added.
    max_document_tokens: int | None = None
    # Whether a reranker's scores run from 0 to 1, or are logits. None leaves it to the checkpoint.
    sigmoid: bool | None = None
    dimensions: int | None = None
    # L2-normalize the embeddings, even if the checkpoint does not.
    normalize: bool = False


class EncodeResult(Struct, frozen=True, tag=True):
    """The embeddings or scores, and the number of input tokens."""

    # For each input, a vector or a single score, in little-endian float32.
    rows: list[bytes]
    tokens: int
    num_truncated: int = 0
