"""The turns of a recording's channels as one stream for a speech model, and the way back."""

import bisect
import itertools

from msgspec.structs import replace

from mlxserve.protocol.parts import ChannelTurn
from mlxserve.protocol.transcription import RATE, Segment, Word

# A turn's quiet edges are not counted as heard, so its text may lie this far beyond what is.
_EDGE_SECONDS = 0.2


class TurnStream:
    """Turns laid end to end. Each is transcribed apart, so people who talk at once are too."""

    def __init__(self, turns: list[ChannelTurn], names: dict[int, str]) -> None:
        self._turns = turns
        self._names = names
        # Where each turn ends in the stream, in samples.
        self.cuts = list(itertools.accumulate(turn.last - turn.first for turn in turns))
        # Segments that a later turn's may still come before.
        self._held: list[Segment] = []

    def take(self, segments: list[Segment]) -> list[Segment]:
        """Take the stream's next segments, and return the recording's that are now in order."""
        if not segments:
            return []
        for segment in segments:
            middle = (segment.start + segment.end) / 2 * RATE
            index = min(bisect.bisect_right(self.cuts, middle), len(self.cuts) - 1)
            self._held.append(self._placed(segment, index))
        # Whatever is still to come starts no earlier than this.
        horizon = self._held[-1].start
        if index + 1 < len(self._turns):
            horizon = min(horizon, _span(self._turns[index + 1])[0])
        self._held.sort(key=lambda segment: segment.start)
        count = bisect.bisect_right(self._held, horizon, key=lambda segment: segment.start)
        ready, self._held = self._held[:count], self._held[count:]
        return ready

    def finish(self) -> list[Segment]:
        """The segments that are still held."""
        ready, self._held = self._held, []
        return ready

    def _placed(self, segment: Segment, index: int) -> Segment:
        """A segment of this turn, with its speaker, and on the recording's clock."""
        turn = self._turns[index]
        earliest, latest = _span(turn)
        offset = (turn.last - self.cuts[index]) / RATE

        def place(time: float) -> float:
            return round(min(max(time + offset, earliest), latest), 3)

        return replace(
            segment,
            start=place(segment.start),
            end=place(segment.end),
            words=[Word(word.word, place(word.start), place(word.end)) for word in segment.words],
            speaker=self._names[turn.speaker],
        )


def _span(turn: ChannelTurn) -> tuple[float, float]:
    """The seconds of the recording between which a turn's text lies."""
    start = max(turn.heard_first / RATE - _EDGE_SECONDS, turn.first / RATE)
    return start, min(turn.heard_last / RATE + _EDGE_SECONDS, turn.last / RATE)
