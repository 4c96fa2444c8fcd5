"""The neutral request to an embedding model or a reranker, and its answer."""

from msgspec import Struct


class EncodeRequest(Struct, frozen=True, kw_only=True, tag=True):
    """Asks for a vector for each input or, given a query, for each one's relevance to it."""

    inputs: list[str | list[int]]
    # The inputs' place in the request, for errors.
    where: str = "input"
    query: str | None = None
    # What a reranker that reads instructions is to judge by.
    instruction: str | None = None
    # Which of the checkpoint's own prompts goes before each input.
    prompt_name: str | None = None
    truncate: bool = False
    # Where to truncate, if short of the model's length.
    max_tokens: int | None = None
    dimensions: int | None = None
    # To length 1, even if the checkpoint does not.
    normalize: bool = False


class EncodeResult(Struct, frozen=True, tag=True):
    # For each input, a vector or a single score, in little-endian float32.
    rows: list[bytes]
    tokens: int
