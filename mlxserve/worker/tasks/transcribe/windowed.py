"""The decoder for models that transcribe a window at a time, such as Whisper.

Windows are cut at pauses and begin where speech does. So silence is never transcribed, no word is
cut in two, and each window's times count from a known sample and cannot drift. Unless
the language is given, each window has its own, and a long pause ends a window.
"""

import itertools
from typing import NamedTuple, Protocol

import numpy as np
from msgspec.structs import replace

from mlxserve.protocol.transcription import RATE, Segment, TranscriptionOptions, Word
from mlxserve.worker.tasks.transcribe.agreement import LocalAgreement
from mlxserve.worker.tasks.transcribe.commits import Resumable, Samples, Transcript
from mlxserve.worker.tasks.transcribe.vad import (
    VoiceDetector,
    amplify_quiet,
    count_audible,
    find_pause,
)

WINDOW = 30 * RATE
_EARLIEST_CUT = 22 * RATE
# The silence that is kept before the first speech.
_LEAD = RATE // 2
# How much new audio starts an interim pass. On a slow machine more gathers between passes.
_INTERIM_INTERVAL = RATE
# Speech later than this after a pass's last word was left out, and gets another pass.
_TAIL = RATE
# After this much silence, the speech may go on in another language.
_LONG_PAUSE = 2 * RATE
# Fewer seconds of speech than this are too few to tell their language by.
_TELLING_SECONDS = 2
# How many times likelier than the last window's language another must be, to take its place.
_SWITCH_ODDS, _SWITCH_ODDS_IF_BRIEF = 2, 100


class WindowResult(NamedTuple):
    """What a model made of one window."""

    # Timed from the window's start.
    segments: list[Segment]
    language: str | None


class _InterimPass(NamedTuple):
    """An interim pass's result, and the audio and the options that gave it."""

    start: int
    end: int
    options: TranscriptionOptions
    result: WindowResult


class LanguagePrior(NamedTuple):
    """The language that a window is expected in, and what its probability is multiplied by."""

    code: str
    weight: float


class Recognizer(Protocol):
    """A model that transcribes one window."""

    def recognize(
        self, samples: Samples, options: TranscriptionOptions, prior: LanguagePrior | None = None
    ) -> Resumable[WindowResult]: ...


class WindowedDecoder:
    """An `AudioDecoder` that cuts its audio into windows. Its positions are samples."""

    def __init__(
        self, recognizer: Recognizer, detector: VoiceDetector, options: TranscriptionOptions
    ) -> None:
        self._recognizer = recognizer
        self._detector = detector
        self.options = options
        self.languages: list[str] = []
        self.is_interim = False
        self.position = self.num_skipped = 0
        self._last_language: str | None = None
        self._chunks: list[Samples] = []
        self._total = self._flushed = self._interim_end = 0
        self._is_catching_up = False
        self._last_pass: _InterimPass | None = None
        self._begin_item()

    @property
    def backlog(self) -> int:
        return self._total - self.position

    @property
    def unsent(self) -> str:
        return self._agreement.unsent

    def catch_up(self) -> None:
        self._is_catching_up = True

    def feed(self, samples: Samples) -> None:
        self._chunks.append(samples)
        self._total += len(samples)

    def flush(self) -> int:
        self._flushed = self._total
        return self._total

    def discard(self) -> None:
        if self.position >= self._flushed:
            self._flushed = self.position
            self._begin_item()
        self._chunks = [self._peek(self._flushed - self.position)]
        self._total = self._interim_end = self._flushed

    def next_pass(self, end: int | None) -> Resumable[Transcript] | None:
        self.is_interim = end is None and self.backlog <= WINDOW
        if not self.is_interim:
            return self._final_pass(end)
        fresh = self._total - max(self._interim_end, self.position)
        if self._is_catching_up or (self.options.live and fresh >= _INTERIM_INTERVAL):
            return self._interim_pass()
        return None

    def _interim_pass(self) -> Resumable[Transcript]:
        """Transcribe the open item so far, and keep its audio for later passes."""
        self._interim_end = self._total
        if not self._skip_silence(self._peek(WINDOW), ends_item=False):
            self._is_catching_up = False
            return Transcript("", [])
        if resumes := self._after_long_pause(self._peek(WINDOW)):
            return (yield from self._finalize(self._peek(resumes), None))
        self._is_catching_up = False
        samples, options = self._peek(WINDOW), self.options
        result = yield from self._recognize(samples)
        self._last_pass = _InterimPass(self.position, self.position + len(samples), options, result)
        hypothesis = "".join(segment.text for segment in result.segments)
        return Transcript(self._agreement.interim(hypothesis), [])

    def _reuse_last_pass(self, num_samples: int) -> WindowResult | None:
        """The last interim result, if no audio has come since. Only silence is ever skipped."""
        last, self._last_pass = self._last_pass, None
        if last is None or (last.end, last.options) != (self.position + num_samples, self.options):
            return None
        offset = (last.start - self.position) / RATE
        segments = [segment.shifted(offset) for segment in last.result.segments]
        return WindowResult(
            _with_monotonic_times(segments, num_samples / RATE), last.result.language
        )

    def _final_pass(self, end: int | None) -> Resumable[Transcript]:
        """Transcribe one window for the last time, and drop the audio that it covers."""

        def available() -> int:
            return (self._total if end is None else end) - self.position

        transcript = Transcript("", [])
        ends_item = end is not None and available() <= WINDOW
        found = self._skip_silence(self._peek(min(available(), WINDOW)), ends_item)
        # Having skipped, an open item may no longer fill a window, and waits for more.
        if found and (end is not None or available() > WINDOW):
            samples = self._peek(min(available(), WINDOW))
            if resumes := self._after_long_pause(samples):
                samples = samples[:resumes]
            elif available() > WINDOW:
                samples = samples[: find_pause(samples, _EARLIEST_CUT)]
            transcript = yield from self._finalize(samples, end)
        if self.position == end:
            self._begin_item()
        return transcript

    def _finalize(self, samples: Samples, end: int | None) -> Resumable[Transcript]:
        """Transcribe the first of the buffered samples, and drop those that the text covers."""
        result = self._reuse_last_pass(len(samples))
        if result is None:
            result = yield from self._recognize(samples)
        segments, language = result
        if self._last_language is None:
            self.languages = []
        if language and language not in self.languages:
            self.languages.append(language)
        self._last_language = language
        shifted = [segment.shifted(self.position / RATE) for segment in segments]
        self._drop(self._covered(samples, segments))
        text = "".join(segment.text for segment in segments)
        return Transcript(self._agreement.finalize(text, is_cut=self.position != end), shifted)

    def _after_long_pause(self, samples: Samples) -> int | None:
        """Where speech is about to resume after a long pause, if the language may change there.

        The pause stays with the speech before it, since it may hold what the detector misses.
        """
        if self.options.language:
            return None
        starts = self._spoken_seconds(samples)[_TELLING_SECONDS - 1 :]
        for earlier, later in itertools.pairwise(starts):
            if later - (earlier + RATE) >= _LONG_PAUSE:
                return later - _LEAD
        return None

    def _spoken_seconds(self, samples: Samples) -> list[int]:
        """Where each second that begins with speech starts. The rest of it is not examined."""
        starts, position = [], 0
        while (gap := self._detector.first_speech(samples[position:])) is not None:
            starts.append(position + gap)
            position += gap + RATE
        return starts

    def _recognize(self, samples: Samples) -> Resumable[WindowResult]:
        prior = None
        if self._last_language and not self.options.language:
            is_brief = len(self._spoken_seconds(samples)) < _TELLING_SECONDS
            odds = _SWITCH_ODDS_IF_BRIEF if is_brief else _SWITCH_ODDS
            prior = LanguagePrior(self._last_language, odds)
        segments, language = yield from self._recognizer.recognize(
            amplify_quiet(samples), self.options, prior
        )
        return WindowResult(_with_monotonic_times(segments, len(samples) / RATE), language)

    def _covered(self, samples: Samples, segments: list[Segment]) -> int:
        """How many samples the segments account for.

        Whisper sometimes stops early. What it did not reach stays for the next pass.
        """
        reached = round(segments[-1].end * RATE) if segments else 0
        rest = samples[reached + _TAIL :]
        missed = reached >= _TAIL and self._detector.first_speech(rest) is not None
        return reached if missed else len(samples)

    def _skip_silence(self, samples: Samples, ends_item: bool) -> bool:
        """Drop what comes before the first speech, and say whether there is any."""
        first = 0 if self.options.is_probe else self._detector.first_speech(samples)
        if first is None and ends_item:
            count = len(samples)
        else:
            count = max((len(samples) if first is None else first) - _LEAD, 0)
        self.num_skipped += count_audible(samples[:count])
        self._drop(count)
        return first is not None

    def _begin_item(self) -> None:
        self._agreement = LocalAgreement()
        self._last_pass = None
        self._last_language = None

    def _peek(self, count: int) -> Samples:
        if len(self._chunks) != 1:
            self._chunks = [np.concatenate([np.zeros(0, np.float32), *self._chunks])]
        return self._chunks[0][:count]

    def _drop(self, count: int) -> None:
        self._chunks = [self._peek(self.backlog)[count:]]
        self.position += count


def _with_monotonic_times(segments: list[Segment], duration: float) -> list[Segment]:
    """Clamp times, which models let run backwards and past the end. Drop empty segments."""
    clock = 0.0

    def next_time(time: float) -> float:
        nonlocal clock
        clock = min(max(clock, time), duration)
        return clock

    ordered = []
    for segment in segments:
        start = next_time(segment.start)
        words = [
            Word(word.word, next_time(word.start), next_time(word.end)) for word in segment.words
        ]
        if segment.text.strip():
            ordered.append(replace(segment, start=start, words=words, end=next_time(segment.end)))
    return ordered
