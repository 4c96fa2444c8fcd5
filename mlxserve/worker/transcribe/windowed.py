"""The decoder for models that hear a window at a time. Its positions are samples.

Windows are cut at pauses and begin where speech does. So silence is never transcribed, no word is
cut in two, and each window's times count from a known sample and cannot drift.
"""

from typing import NamedTuple, Protocol

import numpy as np
from msgspec.structs import replace

from mlxserve.core.speech import RATE, Segment, TranscriptionOptions, Word
from mlxserve.worker.transcribe.agreement import Agreement
from mlxserve.worker.transcribe.commits import Pass, Said, Samples
from mlxserve.worker.transcribe.pauses import Detector, levelled, quietest

WINDOW = 30 * RATE
_EARLIEST_CUT = 22 * RATE
# What is kept ahead of the first speech.
_LEAD = RATE // 2
# How much new sound is worth another guess. On a slow machine more gathers, and guesses are rarer.
_GUESS_AFTER = RATE
# Speech later than this after a pass's last word was left out, and gets another pass.
_TAIL = RATE


class Recognized(NamedTuple):
    # Timed from the window's start.
    segments: list[Segment]
    language: str | None


class Recognizer(Protocol):
    def recognize(self, samples: Samples, options: TranscriptionOptions) -> Pass[Recognized]: ...


class WindowedDecoder:
    def __init__(
        self, recognizer: Recognizer, detector: Detector, options: TranscriptionOptions
    ) -> None:
        self._recognizer = recognizer
        self._detector = detector
        self.options = options
        self.language: str | None = None
        self.guesses = False
        self.position = 0
        self._item_language: str | None = None
        self._pieces: list[Samples] = []
        self._total = self._flushed = self._guessed = 0
        self._begin_item()

    @property
    def backlog(self) -> int:
        return self._total - self.position

    def feed(self, samples: Samples) -> None:
        self._pieces.append(samples)
        self._total += len(samples)

    def flush(self) -> int:
        self._flushed = self._total
        return self._total

    def discard(self) -> None:
        if self.position >= self._flushed:
            self._flushed = self.position
            self._begin_item()
        self._pieces = [self._take(self._flushed - self.position)]
        self._total = self._guessed = self._flushed

    def next_pass(self, end: int | None) -> Pass[Said] | None:
        self.guesses = end is None and self.backlog <= WINDOW
        if not self.guesses:
            return self._settle(end)
        fresh = self._total - max(self._guessed, self.position)
        return self._guess() if self.options.live and fresh >= _GUESS_AFTER else None

    def _guess(self) -> Pass[Said]:
        self._guessed = self._total
        if not self._skip_silence(self._take(WINDOW), ends_item=False):
            return Said("", [])
        segments, _ = yield from self._recognize(self._take(WINDOW))
        return Said(self._agreement.guess("".join(each.text for each in segments)), [])

    def _settle(self, end: int | None) -> Pass[Said]:
        def available() -> int:
            return (self._total if end is None else end) - self.position

        said = Said("", [])
        ends_item = end is not None and available() <= WINDOW
        found = self._skip_silence(self._take(min(available(), WINDOW)), ends_item)
        # Having skipped, an open item may no longer fill a window, and waits for more.
        if found and (end is not None or available() > WINDOW):
            samples = self._take(min(available(), WINDOW))
            if available() > WINDOW:
                samples = samples[: quietest(samples, _EARLIEST_CUT)]
            segments, self.language = yield from self._recognize(samples)
            self._item_language = self.language
            text = self._agreement.settle("".join(each.text for each in segments))
            said = Said(text, [_moved(each, self.position / RATE) for each in segments])
            self._drop(self._covered(samples, segments))
        if self.position == end:
            self._begin_item()
        return said

    def _recognize(self, samples: Samples) -> Pass[Recognized]:
        options = replace(self.options, language=self.options.language or self._item_language)
        segments, language = yield from self._recognizer.recognize(levelled(samples), options)
        return Recognized(_in_order(segments, len(samples) / RATE), language)

    def _covered(self, samples: Samples, segments: list[Segment]) -> int:
        """Whisper sometimes stops early. What it did not reach stays for the next pass."""
        reached = round(segments[-1].end * RATE) if segments else 0
        rest = samples[reached + _TAIL :]
        missed = reached >= _TAIL and self._detector.first_speech(rest) is not None
        return reached if missed else len(samples)

    def _skip_silence(self, samples: Samples, ends_item: bool) -> bool:
        """Drop what comes before the first speech, and say whether there is any."""
        first = 0 if self.options.is_probe else self._detector.first_speech(samples)
        if first is None and ends_item:
            self._drop(len(samples))
        else:
            self._drop(max((len(samples) if first is None else first) - _LEAD, 0))
        return first is not None

    def _begin_item(self) -> None:
        self._agreement = Agreement()
        self._item_language = None

    def _take(self, count: int) -> Samples:
        if len(self._pieces) != 1:
            self._pieces = [np.concatenate([np.zeros(0, np.float32), *self._pieces])]
        return self._pieces[0][:count]

    def _drop(self, count: int) -> None:
        self._pieces = [self._take(self.backlog)[count:]]
        self.position += count


def _in_order(segments: list[Segment], duration: float) -> list[Segment]:
    """Models let time run backwards, and past the end."""
    clock = 0.0

    def next_time(time: float) -> float:
        nonlocal clock
        clock = min(max(clock, time), duration)
        return clock

    ordered = []
    for each in segments:
        start = next_time(each.start)
        words = [Word(w.word, next_time(w.start), next_time(w.end)) for w in each.words]
        if each.text.strip():
            ordered.append(replace(each, start=start, words=words, end=next_time(each.end)))
    return ordered


def _moved(segment: Segment, seconds: float) -> Segment:
    def at(time: float) -> float:
        return round(time + seconds, 3)

    words = [Word(each.word, at(each.start), at(each.end)) for each in segment.words]
    return replace(segment, start=at(segment.start), end=at(segment.end), words=words)
