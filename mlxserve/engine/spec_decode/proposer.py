"""What every source of draft tokens implements."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from mlxserve.engine.sequence import Sequence


class Outcome(NamedTuple):
    """How many draft tokens a sequence was allowed in a step, and what became of them."""

    planned: int
    verified: int
    accepted: int


class Proposer(Protocol):
    """Proposes draft tokens. A wrong one costs time, and changes no answer."""

    def chances(self, sequence: Sequence) -> Iterable[float]:
        """The chance that each of its next draft tokens is right, if those before it were."""

    def propose(self, rows: list[Sequence], counts: list[int]) -> list[list[int]]:
        """For each row of a batch, up to its count of draft tokens. A count may be 0."""

    def observe(self, sequence: Sequence, token: int) -> None:
        """Follow a generated token, whoever drafted it. It has been appended already."""

    def record(self, sequence: Sequence, outcome: Outcome) -> None:
        """Learn how its own draft tokens fared in a step."""

    def forget(self, sequence: Sequence) -> None:
        """Drop what it keeps for a sequence that has ended or been preempted."""
