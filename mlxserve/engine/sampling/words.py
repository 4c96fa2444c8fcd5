"""Finds the tokens for the options that a request gives as text: `bad_words` and DRY's breakers."""

import functools

from mlxserve.models.tokenizer import Tokenizer
from mlxserve.protocol.errors import field_error

_MAX_WORD_TOKENS = 64


def bad_word_tokens(words: tuple[str, ...], tokenizer: Tokenizer) -> list[list[int]]:
    """Each word's tokens, both after a space and without one."""
    spellings = {space + word.lstrip(" ") for word in words for space in ("", " ")} - {"", " "}
    encoded = [tokenizer.encode_within(text) for text in sorted(spellings)]
    found = [tokens for tokens in encoded if tokens]
    if any(len(tokens) > _MAX_WORD_TOKENS for tokens in found):
        cause = f"holds one of more than {_MAX_WORD_TOKENS} tokens"
        raise field_error("bad_words", cause)
    return found


@functools.lru_cache(maxsize=16)
def breaker_tokens(breakers: tuple[str, ...], tokenizer: Tokenizer) -> list[int]:
    """The tokens that hold a breaker, and the last token of a breaker that takes several."""
    texts = [breaker.encode() for breaker in breakers if breaker]
    tokens = {token for breaker in breakers for token in tokenizer.encode_within(breaker)[-1:]}
    pieces = [tokenizer.piece(token) for token in range(tokenizer.size)] if texts else []
    for text in texts:
        tokens.update(token for token, piece in enumerate(pieces) if text in piece)
    return sorted(tokens)
