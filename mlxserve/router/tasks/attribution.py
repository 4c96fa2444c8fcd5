"""Gives a transcript's words to the speakers whose turns a diarization model found."""

import bisect
import itertools
import string
from collections import defaultdict
from collections.abc import Iterable

import regex
from msgspec.structs import replace

from mlxserve.protocol.transcription import Segment, Word

# Word times are off by a few tenths of a second. So a shorter run of words that seems to be
# another's, within one sentence, is only the edge of a turn.
_SHORTEST_RUN_SECONDS = 0.7
ENDS_SENTENCE = regex.compile(r"(?r)[\p{Sentence_Terminal}…][\p{Pe}\p{Pf}\"' ]*$")


def speaker_label(index: int) -> str:
    """A, B and so on, as OpenAI names speakers. After Z comes A2."""
    round_number, place = divmod(index, len(string.ascii_uppercase))
    letter = string.ascii_uppercase[place]
    return f"{letter}{round_number + 1}" if round_number else letter


class Timeline:
    """Who spoke when. A turn is a segment with a speaker and no text, and turns may overlap."""

    def __init__(self, turns: Iterable[Segment]) -> None:
        self.turns = sorted(turns, key=lambda turn: turn.start)
        self._starts = [turn.start for turn in self.turns]
        self._latest_ends = list(itertools.accumulate((turn.end for turn in self.turns), max))

    def seconds_by_speaker(self, spans: Iterable[tuple[float, float]]) -> dict[str, float]:
        """How long each speaker talks within these spans of time."""
        seconds: dict[str, float] = defaultdict(float)
        for start, end in spans:
            for turn in self._near(start, end):
                overlap = _overlap(turn, start, end)
                if overlap > 0 and turn.speaker is not None:
                    seconds[turn.speaker] += overlap
        return seconds

    def speaker_at(self, start: float, end: float) -> str | None:
        """Who talks the most between two times, or else the nearest to them."""
        seconds = self.seconds_by_speaker([(start, end)])
        if seconds:
            return max(seconds, key=lambda speaker: seconds[speaker])
        if not self.turns:
            return None
        return max(self._near(start, end), key=lambda turn: _overlap(turn, start, end)).speaker

    def changes(self) -> list[float]:
        """The times at which another speaker takes over, for longer than an interjection."""
        times = []
        last: Segment | None = None
        for turn in self.turns:
            if last is not None and turn.end < last.end + _SHORTEST_RUN_SECONDS:
                continue
            if last is not None and turn.speaker != last.speaker:
                times.append((last.end + turn.start) / 2)
            last = turn
        return sorted(times)

    def attribute(self, segment: Segment) -> list[Segment]:
        """A segment with its speaker, in several parts if that changes between its words."""
        if not segment.words:
            return [replace(segment, speaker=self.speaker_at(segment.start, segment.end))]
        speakers: list[str | None] = []
        for sentence in _sentences(segment.words):
            speakers += self._speakers_of(sentence)
        if len(set(speakers)) == 1:
            return [replace(segment, speaker=speakers[0])]

        parts, taken = [], 0
        for speaker, words in _runs(segment.words, speakers):
            reached = taken
            for word in words:
                position = segment.text.find(word.word, reached)
                if position >= 0:
                    reached = position + len(word.word)
            if words[-1] is segment.words[-1]:
                reached = len(segment.text)
            text, taken = segment.text[taken:reached], reached
            start, end = words[0].start, words[-1].end
            parts.append(
                replace(
                    segment,
                    start=start,
                    end=end,
                    text=text,
                    words=words,
                    tokens=[],
                    speaker=speaker,
                )
            )
        return parts

    def _speakers_of(self, sentence: list[Word]) -> list[str | None]:
        runs = _runs(sentence, [self.speaker_at(word.start, word.end) for word in sentence])
        durations = [words[-1].end - words[0].start for _, words in runs]
        lasting = [index for index, span in enumerate(durations) if span >= _SHORTEST_RUN_SECONDS]
        if not lasting:
            lasting = [durations.index(max(durations))]
        speakers = []
        for index, (_, words) in enumerate(runs):
            nearest = min(lasting, key=lambda other: abs(other - index))
            speakers += [runs[nearest][0]] * len(words)
        return speakers

    def _near(self, start: float, end: float) -> list[Segment]:
        """The turns that may overlap a span, and the nearest on each side of it."""
        first = bisect.bisect_left(self._latest_ends, start)
        if first:
            first = bisect.bisect_left(self._latest_ends, self._latest_ends[first - 1])
        return self.turns[first : bisect.bisect_right(self._starts, end) + 1]


def _overlap(turn: Segment, start: float, end: float) -> float:
    """The seconds that a turn shares with a span. If it is negative, they are that far apart."""
    return min(turn.end, end) - max(turn.start, start)


def _sentences(words: list[Word]) -> list[list[Word]]:
    sentences: list[list[Word]] = [[]]
    for word in words:
        sentences[-1].append(word)
        if ENDS_SENTENCE.match(word.word):
            sentences.append([])
    return [sentence for sentence in sentences if sentence]


def _runs(words: list[Word], speakers: list[str | None]) -> list[tuple[str | None, list[Word]]]:
    """Group neighbouring words that have the same speaker."""
    pairs = zip(speakers, words, strict=True)
    return [
        (speaker, [word for _, word in group])
        for speaker, group in itertools.groupby(pairs, key=lambda pair: pair[0])
    ]
