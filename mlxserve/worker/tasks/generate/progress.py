"""Tells the front of a request's stage and its prefill, from the transitions of its sequences."""

from mlxserve.engine.sequence import Sequence
from mlxserve.engine.step_output import Transition
from mlxserve.protocol.events import Event, PromptProgress, StageChanged
from mlxserve.protocol.stages import Stage

# A request of several sequences is in the first of these that any of them is in, since a step
# that mixes them spends most of its time on the earlier one. With none of them, it is waiting.
_PRECEDENCE = (Stage.MEDIA, Stage.PREFILL, Stage.DECODING, Stage.LOADING)


class ProgressTracker:
    """Follows one request. `sequences` has `n` choices for each prompt in turn."""

    def __init__(self, sequences: list[Sequence], n: int) -> None:
        self._stage = Stage.WAITING
        self._stages: dict[Sequence, Stage] = {}
        # Each prompt's first choice with its index, until it has been prefilled once.
        self._unprefilled = {sequences[index]: index for index in range(0, len(sequences), n)}
        self._reported: dict[Sequence, int] = {}

    def take(self, transition: Transition) -> list[Event]:
        """The events for one of its sequences' transitions."""
        self._stages[transition.sequence] = transition.stage
        return [*self.review(transition.at), *self._prompt_progress(transition)]

    def review(self, at: float) -> list[Event]:
        """The event for the request's stage, if that has changed, as it may when a choice ends."""
        self._stages = {seq: stage for seq, stage in self._stages.items() if not seq.finished}
        present = set(self._stages.values())
        stage = next((stage for stage in _PRECEDENCE if stage in present), Stage.WAITING)
        if stage is self._stage:
            return []
        self._stage = stage
        return [StageChanged(stage, at)]

    def _prompt_progress(self, transition: Transition) -> list[Event]:
        sequence, stage, at, processed = transition
        choice = self._unprefilled.get(sequence)
        if choice is None or stage in (Stage.WAITING, Stage.LOADING):
            return []
        # What is recomputed after a preemption is no progress.
        if processed <= self._reported.get(sequence, -1):
            return []
        counts = [processed]
        if sequence not in self._reported and processed > sequence.num_cached:
            # As in llama-server, the first report is of the cache alone, even if that is all of it.
            counts.insert(0, sequence.num_cached)
        self._reported[sequence] = processed
        if stage is Stage.DECODING:
            del self._unprefilled[sequence]
        seconds = at - (sequence.admitted_at or at)
        return [
            PromptProgress(choice, sequence.prompt_length, sequence.num_cached, count, seconds)
            for count in counts
        ]
