"""Adapts a tokenizer for llguidance.

By default llguidance matches added tokens only by id. Here markup is text like any other, so a
grammar sees the same bytes as the parser, whether a marker is one token or five.
"""

from llguidance import LLTokenizer, TokenizerWrapper

from mlxserve.models.tokenizer import Tokenizer

# How llguidance marks a token that no text may hold.
_SPECIAL = b"\xff"


def vocabulary(tokenizer: Tokenizer, end_tokens: frozenset[int], markup: str) -> LLTokenizer:
    """Build llguidance's tokenizer, which takes about a second for each 50,000 tokens.

    `markup` holds every marker that a grammar may use.
    """
    ends = sorted(token for token in end_tokens if token < tokenizer.size)
    return LLTokenizer(TokenizerWrapper(_TokenizerAdapter(tokenizer, ends, markup)), eos_token=ends)


class _TokenizerAdapter:
    """The interface that llguidance's TokenizerWrapper reads."""

    def __init__(self, tokenizer: Tokenizer, ends: list[int], markup: str) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = ends[0]
        self.bos_token_id = None
        self.tokens = [tokenizer.piece(token) for token in range(tokenizer.size)]
        control = {
            token for token in tokenizer.control_tokens if self.tokens[token].decode() not in markup
        }
        for token in control.union(ends):
            self.tokens[token] = _SPECIAL + self.tokens[token]
        self._bytes = {
            piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1
        }

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize a text that the grammar forces. The tokens must spell it exactly."""
        tokens = self._tokenizer.encode_within(text.decode(errors="replace"))
        if b"".join(self.tokens[token] for token in tokens) == text:
            return tokens
        return [self._bytes[byte] for byte in text if byte in self._bytes]
