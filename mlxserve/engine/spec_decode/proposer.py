"""What every source of draft tokens implements, and the acceptance rates that they keep."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

from mlxserve.engine.sequence import Sequence

if TYPE_CHECKING:
    import mlx.core as mx


class Proposer(Protocol):
    """Proposes draft tokens. A wrong one costs time, and changes no answer."""

    def chances(self, sequence: Sequence) -> Iterable[float]:
        """The chance that each of its next draft tokens is right, if those before it were."""

    def propose(self, rows: list[Sequence], count: int) -> "list[list[int]] | mx.array":
        """Up to `count` draft tokens for each row of a batch. An array stays on the device."""

    def observe(self, sequence: Sequence, token: int) -> None:
        """Follow a generated token, whoever drafted it. It has been appended already."""

    def record(self, sequence: Sequence, accepted: int, drafted: int) -> None:
        """Learn how its own draft tokens fared in a step."""

    def forget(self, sequence: Sequence) -> None:
        """Drop what it keeps for a sequence that has ended or been preempted."""


class AcceptanceRate:
    """How often draft tokens were right of late. With little to go on, it is its prior."""

    def __init__(self, prior: "AcceptanceRate | float", memory: int, weight: float = 3) -> None:
        """The prior counts as `weight` tries. If it is another rate, that one learns too.

        It counts as it stands now, so that a first sequence does not go on trusting a mere guess.
        """
        self._prior, self._weight = prior, weight
        self._decay = 1 - 1 / memory
        self._hits = self._tries = 0.0
        self.value: float = prior.value if isinstance(prior, AcceptanceRate) else prior

    def record(self, hits: int, tries: int) -> None:
        self._hits = self._hits * self._decay + hits
        self._tries = self._tries * self._decay + tries
        if isinstance(prior := self._prior, AcceptanceRate):
            prior.record(hits, tries)
            prior = prior.value
        self.value = (self._hits + prior * self._weight) / (self._tries + self._weight)
