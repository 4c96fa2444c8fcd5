"""A sequence: one prompt and the tokens generated after it, with the engine's progress on it."""

import itertools
import time
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from mlxserve.models.lora.handle import Lora
from mlxserve.models.placement import Placement, key_for
from mlxserve.protocol.logits import LogitsOptions
from mlxserve.protocol.request import PromptScoring, Sampling


class Score(NamedTuple):
    """A token's log-probability, and its rank in the vocabulary."""

    logprob: float
    rank: int
    # The likeliest tokens with their log-probabilities, best first.
    alternatives: list[tuple[int, float]]


class TokenConstraint(Protocol):
    """Says which tokens may come next: a grammar, or a thinking budget."""

    # A bit for each token, or None if any may.
    mask: bytes | None

    @property
    def binding(self) -> bool:
        """Whether it may still have a mask, now or later."""

    def accept(self, token: int) -> None:
        """Move past a sampled token. Raises ServeError if it cannot go on."""

    def forced_tokens(self) -> list[int]:
        """The next tokens, as far as it leaves no choice."""

    def masks_along(self, drafts: list[int]) -> list[bytes | None]:
        """Its mask, and the one after each draft token, up to the first that it would not allow."""


@dataclass(eq=False, kw_only=True)
class Sequence:
    """One choice of one prompt. It holds no arrays: its KV cache is found by its `id`."""

    # The prompt, then each sampled token once it has been read back from the device.
    tokens: list[int]
    max_tokens: int
    min_tokens: int = 0
    priority: int = 0
    # If false, it starts from no cached prefix, and is not written to the disk.
    reads_cache: bool = True
    # Whether memory is searched for a near miss. One choice of a prompt is enough for that.
    seeks_near_miss: bool = False
    prompt_scoring: PromptScoring | None = None
    sampling: Sampling = field(default_factory=Sampling)
    logit_bias: dict[int, float] = field(default_factory=dict)
    logits_options: LogitsOptions = field(default_factory=LogitsOptions)
    # The texts of those options, tokenized.
    bad_words: list[list[int]] = field(default_factory=list)
    dry_breakers: list[int] = field(default_factory=list)
    seed: int = 0
    logprobs: int | None = None
    grammar: TokenConstraint | None = None
    # No draft reaches past one of these, so the KV cache ends where the reply does.
    end_tokens: frozenset[int] = frozenset()
    # Sequences share a cached prefix only if they have the same salt, and the same adapter.
    salt: str | None = None
    adapter: Lora | None = None
    # Positions in the prompt where a message ends.
    boundaries: list[int] = field(default_factory=list)
    media: list[Placement] = field(default_factory=list)

    id: int = field(default_factory=itertools.count().__next__)
    # How many tokens the KV cache holds. This runs ahead with each step that is launched.
    num_computed: int = 0
    # How many of those came from the prefix cache.
    num_cached: int = 0
    # The positions that were read from the disk into the prefix cache, for this sequence.
    read_from_disk: range = range(0)
    # Where its prompt parts from a cached one that it nearly matches, or 0.
    parts_at: int = 0
    # The scores of the prompt's tokens, from the first that the request asked for.
    prompt_scores: list[Score] = field(default_factory=list)
    # Where prefill saves the state that cannot be rewound.
    snapshot_positions: set[int] = field(default_factory=set)
    last_chunk_size: int = 0
    # Whether it began to wait before any running sequence had got past its first token.
    came_in_burst: bool = False
    # Set by whoever wants no more tokens. The engine lets go of the sequence at its next step.
    finished: bool = False
    # Cleared once its KV cache may hold a NaN or an infinity. No more of it is then shared.
    is_shareable: bool = True
    # Cleared once a step with drafts has given it NaN, since a mere draft may have been the cause.
    may_draft: bool = True
    # Cleared once a pass that it shared with other prompts has failed, to find whose fault it was.
    may_share_prefill: bool = True
    # Draft tokens that were verified, and those of them that were accepted.
    drafted: int = 0
    accepted: int = 0
    admitted_at: float | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        # How many tokens it had when it began to wait: more, if it has been preempted.
        self.prefill_length = len(self.tokens)
        self.arrived_at = time.monotonic()
        self._prompt_keys = list(self.tokens) if self.media or self.salt or self.adapter else []
        for item in self.media:
            self._prompt_keys[item.start : item.end] = [item.layout.key] * (item.end - item.start)
        if self.salt:
            self._prompt_keys[0] = key_for(f"{self._prompt_keys[0]}/{self.salt}")
        if self.adapter:
            # No salt makes this, since a salt follows a slash.
            self._prompt_keys[0] = key_for(f"{self._prompt_keys[0]}+{self.adapter.key}")

    @property
    def keys(self) -> list[int]:
        """The tokens as the prefix cache knows them: media by content, and the first one salted."""
        if not self._prompt_keys:
            return self.tokens
        return self._prompt_keys + self.tokens[self.prompt_length :]

    @property
    def draft_scope(self) -> str:
        """Sequences draft from each other's replies only if this is the same."""
        return repr((self.salt, self.adapter and self.adapter.key))

    @property
    def precedence(self) -> tuple[int, float]:
        """A sort key: by priority, and then in order of arrival."""
        return -self.priority, self.arrived_at

    @property
    def next_to_score(self) -> int | None:
        """The first prompt position whose log-probability is wanted and not yet known."""
        if self.prompt_scoring is None:
            return None
        position = max(self.prompt_scoring.start, 1) + len(self.prompt_scores)
        return position if position < self.prompt_length else None

    @property
    def num_reusable(self) -> int:
        """How many of its tokens may come from the prefix cache. The last is always computed."""
        if not self.reads_cache and self.admitted_at is None:
            return 0
        return (self.next_to_score or len(self.tokens)) - 1

    @property
    def num_from_disk(self) -> int:
        """How many of its cached tokens came from the disk. Some may have been evicted since."""
        read = self.read_from_disk
        return len(range(read.start, min(read.stop, self.num_cached)))

    @property
    def num_to_prefill(self) -> int:
        """How many tokens prefill has left. A last token after a KV cache is simply decoded."""
        remaining = self.prefill_length - self.num_computed
        if remaining <= 1 and self.num_computed:
            return 0
        return remaining

    @property
    def has_unread_token(self) -> bool:
        """Whether its latest token has been sampled, and is still on the device."""
        return self.num_computed >= len(self.tokens)

    @property
    def needs_mask(self) -> bool:
        """Whether a grammar must see each token before the next is drawn."""
        return self.grammar is not None and self.grammar.binding

    @property
    def max_step_tokens(self) -> int:
        """The most tokens that its next decode step may feed it, drafts included."""
        return self.max_tokens - self.num_sampled if self.may_draft else 1

    @property
    def is_done(self) -> bool:
        """Whether it needs no further step."""
        return self.finished or max(self.num_sampled, self.num_generated) >= self.max_tokens

    @property
    def num_sampled(self) -> int:
        """How many tokens have been sampled, read back or not."""
        return max(0, self.num_computed - self.prompt_length + 1)

    @property
    def num_generated(self) -> int:
        """How many tokens have been sampled and read back."""
        return len(self.tokens) - self.prompt_length

    def snapshots_within(self, start: int, end: int) -> list[int]:
        """The snapshot positions that a chunk passes or ends at, in ascending order."""
        return sorted(position for position in self.snapshot_positions if start < position <= end)

    def uncuttable_at(self, position: int) -> Placement | None:
        """The picture that forbids a pass to end at this position, if there is one."""
        inside = (item for item in self.media if item.start < position < item.end)
        return next((item for item in inside if item.bidirectional), None)

    def advance(self, count: int) -> None:
        """Count tokens as computed, and free the encoded media that they have passed."""
        self.num_computed += count
        if self.num_computed - count < self.prefill_length:
            for item in self.media:
                if item.end <= self.num_computed:
                    item.inputs.release()


def shared_length(first: list[int], second: list[int]) -> int:
    """The length of the common prefix. Comparing halves keeps the loop over tokens in C."""
    low = 0
    high = min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
