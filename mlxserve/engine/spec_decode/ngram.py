"""N-gram drafts: a sequence will go on as it did after the same tokens before, or as a reply did.

The first is prompt lookup. The second finds what the model has written in other conversations.
"""

import bisect
from collections.abc import Iterable, Iterator

from mlxserve.engine.sequence import Sequence
from mlxserve.engine.spec_decode.acceptance import AcceptanceRate
from mlxserve.engine.spec_decode.proposer import Outcome
from mlxserve.engine.spec_decode.replies import NO_MATCH, ReplyIndex

# A match of this many tokens is followed for as long as it holds, with no search for a better one.
_TRUSTED = 8
# The most draft tokens for each token that has matched.
_REACH = 3
# Matches are rated in buckets of length, which start at these.
_BUCKETS = (1, 2, 3, 4, 6, 8, 16)
_BUCKET_OF = [bisect.bisect(_BUCKETS, length) - 1 for length in range(_BUCKETS[-1] + 1)]

# A rate for each bucket, by whether the match is in another reply.
Rates = dict[bool, list[AcceptanceRate]]


def initial_rates() -> Rates:
    """The rates that all of a model's sequences start from and add to."""
    priors = [length / (length + 3) for length in _BUCKETS]
    return {
        in_reply: [AcceptanceRate(prior, memory=512) for prior in priors]
        for in_reply in (False, True)
    }


class NgramProposer:
    """The `Proposer` of n-gram lookup."""

    def __init__(self, replies: ReplyIndex | None = None) -> None:
        self._replies = replies
        self._rates = initial_rates()
        self._matchers: dict[Sequence, NgramMatcher] = {}

    def chances(self, sequence: Sequence) -> Iterable[float]:
        return self._matchers[sequence].chances()

    def propose(self, rows: list[Sequence], counts: list[int]) -> list[list[int]]:
        drafts = []
        for sequence, count in zip(rows, counts, strict=True):
            drafts.append(self.continuation(sequence, count) if count else [])
        return drafts

    def continuation(self, sequence: Sequence, count: int) -> list[int]:
        return self._matchers[sequence].propose(count)

    def observe(self, sequence: Sequence, token: int) -> None:
        if sequence not in self._matchers:
            # A request that bypasses the caches bypasses this one too.
            replies = self._replies if sequence.reads_cache else None
            earlier, scope = sequence.tokens[:-1], sequence.draft_scope
            self._matchers[sequence] = NgramMatcher(earlier, self._rates, replies, scope)
        self._matchers[sequence].observe(token)

    def record(self, sequence: Sequence, outcome: Outcome) -> None:
        """There is nothing more to learn: `observe` has checked every token."""

    def forget(self, sequence: Sequence) -> None:
        self._matchers.pop(sequence, None)


class NgramMatcher:
    """Finds one sequence's latest tokens among its earlier ones, or in other replies.

    Each new token is checked against the proposal, so rates are learnt even without drafting. The
    tokens are kept as the characters of a string, whose search runs in C and needs no index.
    """

    def __init__(
        self,
        tokens: list[int],
        shared: Rates,
        replies: ReplyIndex | None = None,
        salt: str | None = None,
    ) -> None:
        self._text = "".join(map(chr, tokens))
        self._rates = {
            in_reply: [AcceptanceRate(prior, memory=32) for prior in priors]
            for in_reply, priors in shared.items()
        }
        self._replies = replies
        self._reply = replies.begin(salt) if replies else None
        # The proposal starts at a position in another reply's text, or else in its own.
        self._other: str | None = None
        self._position = 0
        # How many tokens before that position match the latest ones.
        self._length = 0

    def observe(self, token: int) -> None:
        self._text += chr(token)
        if self._replies and self._reply:
            self._replies.append(self._reply, token)
        if self._length:
            self._follow(token)
        if self._length < _TRUSTED:
            self._search_own_tokens()
            self._search_replies()

    def chances(self) -> Iterator[float]:
        """The chance that each draft token is right, if those before it were."""
        count = _REACH * self._length
        if self._other:
            count = min(count, len(self._other) - self._position)
        return (self._rate(self._length + depth).value for depth in range(count))

    def propose(self, count: int) -> list[int]:
        """The tokens after the match. If they reach the sequence's end, they are repeated."""
        if not self._length:
            return []
        rest = (self._other or self._text)[self._position : self._position + count]
        if not self._other:
            rest = (rest * count)[:count]
        return list(map(ord, rest))

    def _rate(self, length: int) -> AcceptanceRate:
        return self._rates[bool(self._other)][_BUCKET_OF[min(length, _BUCKETS[-1])]]

    def _follow(self, token: int) -> None:
        """Move the match past a new token, or drop it if it predicted another or has ended."""
        source = self._other or self._text
        is_right = source[self._position] == chr(token)
        self._rate(self._length).record(is_right, 1)
        self._position += 1
        self._length += 1
        if not is_right or self._position == len(source):
            self._other = None
            self._length = 0

    def _search_own_tokens(self) -> None:
        """Find the longest match of the latest tokens, and of equally long ones the latest."""
        text, end = self._text, len(self._text) - 1
        for length in range(max(self._length, 1), min(_TRUSTED, end) + 1):
            start = text.rfind(text[-length:], 0, end)
            if start < 0:
                return
            end = start + length
            self._other = None
            self._position = end
            self._length = length

    def _search_replies(self) -> None:
        """Take a match in another reply, if it is longer. In a tie, its own tokens win."""
        found = NO_MATCH
        if self._replies and self._reply:
            found = self._replies.find(self._reply, self._text)
        if found.length > self._length:
            self._other, self._position, self._length = found
