"""An index of a model's recent replies, in which any later sequence can look up its latest tokens.

It is a table of fixed size, from the hash of a few tokens to the latest place where they occurred.
Nothing is ever removed from it. A look-up compares the tokens and the salt at that place, so it is
not misled by a collision or by a reply that has been dropped.
"""

import itertools
from array import array
from dataclasses import dataclass
from typing import NamedTuple

from mlxserve.models.placement import key_for

# The tokens that are kept, at up to 4 bytes each. The table's slots take 8 MB more.
MAX_TOKENS = 2**18
_NUM_SLOTS = 2**20
# A reply's own bookkeeping takes as much memory as this many tokens.
_REPLY_OVERHEAD = 64
# The runs of tokens that are indexed, longest first.
_LENGTHS = (8, 4, 2)


class Match(NamedTuple):
    """A place in a text of tokens, and how many tokens before it equal a sequence's latest."""

    text: str
    position: int
    length: int


NO_MATCH = Match("", 0, 0)


@dataclass
class Reply:
    """One sequence's generated tokens, as the characters of a string."""

    number: int
    # Stands for its salt. Only a reply with the same salt can draft from it.
    scope: int
    text: str = ""


class ReplyIndex:
    """The latest replies, finished or not. The oldest is dropped to make room."""

    def __init__(self) -> None:
        self._replies: dict[int, Reply] = {}
        self._numbers = itertools.count(1)
        self._size = 0
        # A reply's number times `MAX_TOKENS`, plus a position in it.
        self._slots = array("q", [0]) * _NUM_SLOTS

    def begin(self, salt: str | None) -> Reply:
        reply = Reply(next(self._numbers), key_for(salt or ""))
        self._replies[reply.number] = reply
        self._grow(_REPLY_OVERHEAD)
        return reply

    def append(self, reply: Reply, token: int) -> None:
        """Add a token, as what follows the reply's latest ones."""
        if reply.number not in self._replies:
            return
        for length in _LENGTHS:
            if length <= len(reply.text):
                slot = _slot(reply.scope, reply.text[-length:])
                self._slots[slot] = reply.number * MAX_TOKENS + len(reply.text)
        reply.text += chr(token)
        self._grow(1)

    def find(self, asker: Reply, text: str) -> Match:
        """Where another reply has the most of this text's last tokens, with a token after them."""
        for length in _LENGTHS:
            wanted = text[-length:]
            number, position = divmod(self._slots[_slot(asker.scope, wanted)], MAX_TOKENS)
            reply = self._replies.get(number)
            if reply is None or reply is asker or reply.scope != asker.scope:
                continue
            if reply.text.endswith(wanted, 0, position):
                return Match(reply.text, position, _common_ending(text, reply.text, position))
        return NO_MATCH

    def _grow(self, num_tokens: int) -> None:
        self._size += num_tokens
        while self._size > MAX_TOKENS:
            oldest = self._replies.pop(next(iter(self._replies)))
            self._size -= len(oldest.text) + _REPLY_OVERHEAD


def _slot(scope: int, tokens: str) -> int:
    return hash((scope, tokens)) % _NUM_SLOTS


def _common_ending(text: str, other: str, end: int) -> int:
    """How many of a text's last tokens the other has before `end`, up to the longest run."""
    limit = min(len(text), end, _LENGTHS[0])
    length = 0
    while length < limit and text[-1 - length] == other[end - 1 - length]:
        length += 1
    return length
