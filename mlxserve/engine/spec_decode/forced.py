"""Tokens that a grammar forces, such as a JSON schema's keys, as drafts that need no guessing."""

import itertools
from collections.abc import Iterable

from mlxserve.engine.sequence import Sequence
from mlxserve.engine.spec_decode.acceptance import AcceptanceRate
from mlxserve.engine.spec_decode.proposer import Outcome

# Where this share of a reply's tokens is forced, they are worth more than launching steps ahead.
_COMMON = 0.1


class ForcedProposer:
    """The `Proposer` of forced tokens. They are verified like any, and so get their scores."""

    def __init__(self) -> None:
        self._shares: dict[Sequence, AcceptanceRate] = {}

    def chances(self, sequence: Sequence) -> Iterable[float]:
        if sequence.num_sampled > sequence.num_generated and sequence in self._shares:
            # What an unread token will force is not known yet. Offering one certain draft makes
            # the scheduler wait until that token is read.
            return [1.0] if self._shares[sequence].value > _COMMON else []
        return itertools.repeat(1.0, len(_forced(sequence)))

    def propose(self, rows: list[Sequence], counts: list[int]) -> list[list[int]]:
        return [_forced(sequence)[:count] for sequence, count in zip(rows, counts, strict=True)]

    def observe(self, sequence: Sequence, token: int) -> None:
        if sequence.grammar:
            share = self._shares.setdefault(sequence, AcceptanceRate(0.3, memory=32))
            # The grammar has not yet been moved past this step's tokens.
            share.record(token in _forced(sequence), 1)

    def record(self, sequence: Sequence, outcome: Outcome) -> None:
        """There is nothing to learn: they are always right."""

    def forget(self, sequence: Sequence) -> None:
        self._shares.pop(sequence, None)


def _forced(sequence: Sequence) -> list[int]:
    return sequence.grammar.forced_tokens() if sequence.grammar else []
