"""The neutral request to an embedding model or a reranker, and its answer."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from mlxserve.core.checkpoint import read_json, text_setting, trained_context


class Encoding(Struct, frozen=True, kw_only=True, tag=True):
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


class Encoded(Struct, frozen=True, tag=True):
    # For each input, a vector or a single score, in little-endian float32.
    rows: list[bytes]
    tokens: int


def input_length(folder: Path, config: dict[str, Any]) -> int | None:
    """The longest input that it was trained on, which is often less than it has positions for."""
    positions = trained_context(config)
    if positions and config.get("model_type") == "xlm-roberta":
        # Its positions are counted on from the padding token's id, which is 1.
        positions -= 2
    stated = read_json(folder / "sentence_bert_config.json", required=False)
    return min(filter(None, (positions, text_setting(stated, "max_seq_length"))), default=None)
