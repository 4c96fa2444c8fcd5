"""One stream of tokens, as the scheduler sees it."""

from dataclasses import dataclass, field

from mlxserve.core.request import Sampling


@dataclass(eq=False, kw_only=True)
class Sequence:
    # The prompt, then each sampled token once it has been read back from the device.
    tokens: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int = 0
    logprobs: int | None = None
    # Positions in the prompt where a message ends.
    boundaries: list[int] = field(default_factory=list)

    # How many tokens the cache holds. This runs ahead with each step that is launched.
    computed: int = 0
    # How many of those came from the prefix cache.
    cached: int = 0
    # Where prefill pauses for a snapshot.
    marks: set[int] = field(default_factory=set)
    # Set by whoever wants no more tokens. The engine lets go of the sequence at its next step.
    finished: bool = False
    admitted_at: float = 0.0
    prefilled_at: float = 0.0

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def to_prefill(self) -> int:
        """Prefill stops one token short. The last is decoded, so only decoding computes logits."""
        return max(0, self.prompt_length - 1 - self.computed)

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
