"""What a step of the engine returns."""

from dataclasses import dataclass, field
from typing import NamedTuple

from mlxserve.engine.sampling.step import Sampled
from mlxserve.engine.sequence import Sequence
from mlxserve.protocol.stages import Stage


class Transition(NamedTuple):
    """A sequence's move to a stage, or its progress in prefill. Decoding makes none."""

    sequence: Sequence
    stage: Stage
    at: float
    # How many tokens of its prompt are known to be cached or computed.
    processed: int = 0

    @classmethod
    def after(cls, sequence: Sequence, num_computed: int, at: float) -> "Transition":
        """Where a sequence is with this many tokens in its cache. The last one may be decoded."""
        if num_computed and num_computed >= sequence.prefill_length - 1:
            return cls(sequence, Stage.DECODING, at, sequence.prompt_length)
        return cls(sequence, Stage.PREFILL, at, min(num_computed, sequence.prompt_length))


@dataclass
class StepOutput:
    """The tokens that a step has read, and the sequences that moved on or failed in it."""

    transitions: list[Transition] = field(default_factory=list)
    sampled: list[Sampled] = field(default_factory=list)
    failed: list[tuple[Sequence, Exception]] = field(default_factory=list)

    def fail(self, sequence: Sequence, error: Exception) -> None:
        if not sequence.finished:
            self.failed.append((sequence, error))
        sequence.finished = True
