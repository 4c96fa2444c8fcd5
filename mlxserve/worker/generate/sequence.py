"""One stream of tokens, as the scheduler sees it."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from mlxserve.core.request import PromptScoring, Sampling
from mlxserve.worker.models.placement import Placement, key_for


class Score(NamedTuple):
    logprob: float
    rank: int
    # The likeliest tokens with their log-probabilities, best first.
    alternatives: list[tuple[int, float]]


class TokenConstraint(Protocol):
    """Says which tokens may come next."""

    # A bit for each token, or None if any may.
    mask: bytes | None

    @property
    def binding(self) -> bool:
        """False once it will never have a mask again."""

    def accept(self, token: int) -> None:
        """Raises ServeError if it cannot go on."""

    def masks_along(self, drafts: list[int]) -> list[bytes | None]:
        """Its mask, and the one after each draft, up to the first that it would not allow."""


@dataclass(eq=False, kw_only=True)
class Sequence:
    # The prompt, then each sampled token once it has been read back from the device.
    tokens: list[int]
    max_tokens: int
    min_tokens: int = 0
    priority: int = 0
    reads_cache: bool = True
    prompt_scoring: PromptScoring | None = None
    sampling: Sampling = field(default_factory=Sampling)
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int = 0
    logprobs: int | None = None
    guide: TokenConstraint | None = None
    # No draft reaches past one of these, so the cache ends where the reply does.
    end_tokens: frozenset[int] = frozenset()
    # Sequences share a cached prefix only if they have the same.
    salt: str | None = None
    # Positions in the prompt where a message ends.
    boundaries: list[int] = field(default_factory=list)
    media: list[Placement] = field(default_factory=list)

    # How many tokens the cache holds. This runs ahead with each step that is launched.
    computed: int = 0
    # How many of those came from the prefix cache.
    cached: int = 0
    # While it waits: how long a start it shares with each running prompt.
    shared_with: "dict[Sequence, int]" = field(default_factory=dict)
    # Of the prompt's tokens, from the first that it asked for.
    prompt_scores: list[Score] = field(default_factory=list)
    # Where prefill pauses for a snapshot.
    marks: set[int] = field(default_factory=set)
    # Set by whoever wants no more tokens. The engine lets go of the sequence at its next step.
    finished: bool = False
    drafted: int = 0
    accepted: int = 0
    admitted_at: float = 0.0
    prefilled_at: float = 0.0

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        # How many tokens it had when it was last admitted: more, if it has been paused.
        self.known = len(self.tokens)
        self.arrived_at = time.monotonic()
        self._prompt_keys = list(self.tokens) if self.media or self.salt else []
        for each in self.media:
            self._prompt_keys[each.start : each.end] = [each.key] * (each.end - each.start)
        if self.salt:
            self._prompt_keys[0] = key_for(f"{self._prompt_keys[0]}/{self.salt}")

    @property
    def keys(self) -> list[int]:
        """The tokens as the prefix cache knows them."""
        own = self._prompt_keys
        return own + self.tokens[self.prompt_length :] if own else self.tokens

    @property
    def precedence(self) -> tuple[int, float]:
        """The least goes first."""
        return -self.priority, self.arrived_at

    @property
    def next_to_score(self) -> int | None:
        scoring = self.prompt_scoring
        position = scoring and max(scoring.start, 1) + len(self.prompt_scores)
        return position if position and position < self.prompt_length else None

    @property
    def reusable(self) -> int:
        """How many of its tokens may come from a cache. The last is always decoded."""
        if not self.reads_cache and not self.admitted_at:
            return 0
        return (self.next_to_score or len(self.tokens)) - 1

    def uncuttable_at(self, position: int) -> Placement | None:
        inside = (each for each in self.media if each.whole and each.start < position < each.end)
        return next(inside, None)

    def advance(self, count: int) -> None:
        self.computed += count
        if self.computed - count < self.known:
            for each in self.media:
                if each.end <= self.computed:
                    each.supply.release()

    @property
    def to_prefill(self) -> int:
        """Prefill stops one token short. The last is decoded, so only decoding computes logits."""
        return max(0, self.known - 1 - self.computed)

    @property
    def launched(self) -> int:
        """How many tokens have been sampled, read back or not."""
        return max(0, self.computed - self.prompt_length + 1)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length


def shared_length(first: list[int], second: list[int]) -> int:
    """The length of the common prefix. Comparing halves keeps the loop over tokens in C."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
