"""Refuses token ids that come from another tokenizer, as LangChain's do by default."""

import itertools
from collections import Counter

from mlxserve.models.tokenizer import Tokenizer, check_tokens
from mlxserve.protocol.errors import ServeError, field_error

_ADVICE = (
    "Send text, or this model's own ids. "
    "LangChain's OpenAIEmbeddings needs check_embedding_ctx_length=False"
)
# A model's own ids may differ this much from a fresh encoding, where pieces were joined.
_TOLERATED_SHARE = 0.05
_JUDGED_TOKENS = 512


def check_own_tokens(tokens: list[int], tokenizer: Tokenizer, vocabulary: int, field: str) -> None:
    """Raise unless this tokenizer could have written these ids."""
    try:
        check_tokens(tokens, vocabulary, field)
    except ServeError as error:
        raise ServeError(f"{error.message}. {_ADVICE}", field=field) from None
    if not _has_special_tokens(tokens, tokenizer) and _is_foreign(tokens, tokenizer):
        cause = "holds token ids that this model's tokenizer would not have written"
        raise field_error(field, f"{cause}. {_ADVICE}")


def _has_special_tokens(tokens: list[int], tokenizer: Tokenizer) -> bool:
    """Whether they begin and end with what this tokenizer puts around a text."""
    around = tokenizer.encode("", add_special=True)
    return bool(around) and set(around) <= {*tokens[:1], *tokens[-1:]}


def _is_foreign(tokens: list[int], tokenizer: Tokenizer) -> bool:
    """Whether their text comes to other tokens.

    They may be a slice of a longer text, so they are judged from the first whole word to the last
    whole character.
    """
    judged = list(
        itertools.dropwhile(
            lambda token: not tokenizer.piece(token).startswith(b" "), tokens[:_JUDGED_TOKENS]
        )
    )
    while judged and not tokenizer.decode(judged[-1:]).strip().strip("\ufffd"):
        judged.pop()
    lost = Counter(judged) - Counter(tokenizer.encode(tokenizer.decode(judged)))
    return lost.total() > _TOLERATED_SHARE * len(judged)
