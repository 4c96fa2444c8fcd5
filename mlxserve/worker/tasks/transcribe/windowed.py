"""The decoder for models that transcribe a window at a time, such as Whisper.

Windows are cut at pauses and begin where speech does. So silence is never transcribed, no word is
cut in two, and each window's times count from a known sample and cannot drift. Unless
the language is given, each window has its own, and a long pause ends a window.

Where a window is cut depends only on the audio, and never on an earlier window's text. So a file's
windows can be decoded together, and their text does not depend on how many are.
"""

import bisect
import itertools
from typing import NamedTuple, Protocol

import numpy as np
from msgspec.structs import replace

from mlxserve.protocol.transcription import RATE, Segment, TranscriptionOptions, Word
from mlxserve.worker.tasks.transcribe.agreement import LocalAgreement
from mlxserve.worker.tasks.transcribe.commits import Samples, Transcript
from mlxserve.worker.tasks.transcribe.passes import Resumable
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


class EncodedWindow(NamedTuple):
    """A window whose language is known, and the work that remains to get its text."""

    language: str | None
    # Its segments are timed from the window's start.
    decoding: Resumable[list[Segment]]


class _InterimPass(NamedTuple):
    """An interim pass's result, and the audio and the options that gave it."""

    start: int
    end: int
    options: TranscriptionOptions
    language: str | None
    segments: list[Segment]


class LanguagePrior(NamedTuple):
    """The language that a window is expected in, and what its probability is multiplied by."""

    code: str
    weight: float


class Recognizer(Protocol):
    """A model that transcribes one window."""

    def encode(
        self, samples: Samples, options: TranscriptionOptions, prior: LanguagePrior | None = None
    ) -> Resumable[EncodedWindow]: ...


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
        self.num_skipped = 0
        # The audio that no window has taken yet, which lies between the next two positions.
        self._chunks: list[Samples] = []
        self._cut = self._total = 0
        # Where the windows start that have been cut, and are not yet transcribed.
        self._unfinished: list[int] = []
        self._flushed = self._interim_end = 0
        self._is_catching_up = False
        self._last_language: str | None = None
        self._last_pass: _InterimPass | None = None
        self._begin_item()

    @property
    def position(self) -> int:
        return min(self._unfinished, default=self._cut)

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
            self._flushed = self._cut
            self._unfinished.clear()
            self._begin_item()
        self._chunks = [self._peek(self._flushed - self._cut)]
        self._total = self._interim_end = self._flushed

    def can_look_ahead(self, end: int | None) -> bool:
        # Live text is matched against what was sent before it, so its windows go in order.
        if self.options.live:
            return False
        if self.options.early_text and not self._has_finished_window:
            return False
        return self._has_whole_window(end) and self._cut != end

    def next_pass(self, end: int | None) -> Resumable[Transcript] | None:
        self.is_interim = not self._has_whole_window(end)
        if not self.is_interim:
            return self._final_pass(end)
        num_fresh = self._total - max(self._interim_end, self._cut)
        if self._is_catching_up or (self.options.live and num_fresh >= _INTERIM_INTERVAL):
            return self._interim_pass()
        return None

    def _interim_pass(self) -> Resumable[Transcript]:
        """Transcribe the open item so far, and keep its audio for later passes."""
        self._interim_end = self._total
        if not self._skip_silence(self._peek(WINDOW), is_closed=False):
            self._is_catching_up = False
            return Transcript("", [])
        samples = self._peek(WINDOW)
        resumes = self._after_long_pause(samples)
        if resumes is not None:
            self.is_interim = False
            return (yield from self._finalize(resumes, None))
        self._is_catching_up = False
        start, options = self._cut, self.options
        window = yield from self._encode(samples, self._last_language)
        segments = yield from window.decoding
        self._last_pass = _InterimPass(
            start, start + len(samples), options, window.language, segments
        )
        return Transcript(self._agreement.interim(_text_of(segments)), [])

    def _final_pass(self, end: int | None) -> Resumable[Transcript]:
        """Cut the next window, and transcribe it for the last time."""
        transcript = Transcript("", [])
        boundary = self._next_boundary(end)
        available = self._available(boundary)
        is_closed = boundary is not None and available <= WINDOW
        has_speech = self._skip_silence(self._peek(min(available, WINDOW)), is_closed)
        # Having skipped, an open item may no longer fill a window, and waits for more.
        if has_speech and self._has_whole_window(end):
            transcript = yield from self._finalize(self._window_length(boundary), end)
        if self.position == end:
            self._begin_item()
        return transcript

    def _next_boundary(self, end: int | None) -> int | None:
        """The next place in the buffer that no window may span: a requested cut, or `end`."""
        cuts = self.options.cuts
        index = bisect.bisect_right(cuts, self._cut)
        if index < len(cuts) and cuts[index] - self._cut <= self._available(end):
            return cuts[index]
        return end

    def _has_whole_window(self, end: int | None) -> bool:
        """Whether more audio could no longer change the next window."""
        return self._next_boundary(end) is not None or self._available(None) > WINDOW

    def _window_length(self, boundary: int | None) -> int:
        samples = self._peek(min(self._available(boundary), WINDOW))
        resumes = self._after_long_pause(samples)
        if resumes is not None:
            return resumes
        if self._available(boundary) > WINDOW:
            return find_pause(samples, _EARLIEST_CUT)
        return len(samples)

    def _finalize(self, length: int, end: int | None) -> Resumable[Transcript]:
        """Take this many samples from the buffer, and transcribe them."""
        start = self._cut
        # A view would keep the whole buffer alive.
        samples = self._peek(length).copy()
        self._unfinished.append(start)
        self._drop(length)
        window = self._reuse_last_pass(start, start + length)
        if window is None:
            window = yield from self._encode(samples, self._last_language)
        if self._last_language is None:
            self.languages = []
        self._last_language = window.language
        segments = yield from self._decode_whole(window, samples, start)
        self._unfinished.remove(start)
        self._has_finished_window = True
        text = self._agreement.finalize(_text_of(segments), is_cut=start + length != end)
        return Transcript(text, segments)

    def _reuse_last_pass(self, start: int, end: int) -> EncodedWindow | None:
        """The last interim result, if no audio has come since. Only silence is ever skipped."""
        last, self._last_pass = self._last_pass, None
        if last is None or (last.end, last.options) != (end, self.options):
            return None
        offset = (last.start - start) / RATE
        segments = [segment.shifted(offset) for segment in last.segments]
        return EncodedWindow(last.language, _decoded(segments))

    def _decode_whole(
        self, window: EncodedWindow, samples: Samples, start: int
    ) -> Resumable[list[Segment]]:
        """Decode a window. Whisper sometimes stops early, and then the rest gets another pass."""
        segments: list[Segment] = []
        while True:
            if window.language and window.language not in self.languages:
                self.languages.append(window.language)
            found = _with_monotonic_times((yield from window.decoding), len(samples) / RATE)
            segments += [segment.shifted(start / RATE) for segment in found]
            resumes = self._start_of_missed_speech(samples, found)
            if resumes is None:
                return segments
            samples, start = samples[resumes:], start + resumes
            window = yield from self._encode(samples, window.language)

    def _start_of_missed_speech(self, samples: Samples, segments: list[Segment]) -> int | None:
        if not segments:
            return None
        reached = round(segments[-1].end * RATE)
        if reached < _TAIL or self._detector.first_speech(samples[reached + _TAIL :]) is None:
            return None
        gap = self._detector.first_speech(samples[reached:]) or 0
        return reached + max(gap - _LEAD, 0)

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

    def _encode(self, samples: Samples, last_language: str | None) -> Resumable[EncodedWindow]:
        prior = None
        if last_language and not self.options.language:
            is_brief = len(self._spoken_seconds(samples)) < _TELLING_SECONDS
            odds = _SWITCH_ODDS_IF_BRIEF if is_brief else _SWITCH_ODDS
            prior = LanguagePrior(last_language, odds)
        return self._recognizer.encode(amplify_quiet(samples), self.options, prior)

    def _skip_silence(self, samples: Samples, is_closed: bool) -> bool:
        """Drop what comes before the first speech, and say whether there is any.

        Unless the samples are closed by a boundary, speech may begin just after them.
        """
        if self.options.is_probe:
            return True
        first = self._detector.first_speech(samples)
        if first is not None:
            count = max(first - _LEAD, 0)
        elif is_closed:
            count = len(samples)
        else:
            count = max(len(samples) - _LEAD, 0)
        self.num_skipped += count_audible(samples[:count])
        self._drop(count)
        return first is not None

    def _begin_item(self) -> None:
        self._agreement = LocalAgreement()
        self._last_language = None
        self._last_pass = None
        self._has_finished_window = False

    def _available(self, end: int | None) -> int:
        """How many samples are left to cut, before `end` or in all."""
        if end is None:
            return self._total - self._cut
        return end - self._cut

    def _peek(self, count: int) -> Samples:
        if len(self._chunks) != 1:
            self._chunks = [np.concatenate([np.zeros(0, np.float32), *self._chunks])]
        return self._chunks[0][:count]

    def _drop(self, count: int) -> None:
        self._chunks = [self._peek(self._available(None))[count:]]
        self._cut += count


def _decoded(segments: list[Segment]) -> Resumable[list[Segment]]:
    """A decoding that has nothing left to do."""
    yield from ()
    return segments


def _text_of(segments: list[Segment]) -> str:
    return "".join(segment.text for segment in segments if segment.text.strip())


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
