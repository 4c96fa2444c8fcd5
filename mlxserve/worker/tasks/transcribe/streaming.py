"""The decoder for natively streaming models, which emit one token for each 80 ms frame.

The model's context carries on from one item into the next. Decoded frames cannot be taken back, so
a clear starts a new context, which begins once the commits of the last one have drained.
"""

import bisect
import codecs
from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from mlxserve.protocol.transcription import RATE, Segment, TranscriptionOptions
from mlxserve.worker.tasks.transcribe.commits import Samples, Transcript
from mlxserve.worker.tasks.transcribe.passes import Resumable

FRAME = 1280
# The spectrogram looks this far ahead, so a frame appears only with the start of the next.
LOOKAHEAD = 40
# The silence after an item, beyond the model's delay, that brings its last words out.
_FLUSH_FRAMES = 11
_LONGEST_SEGMENT_FRAMES = 100


class ModelStream(Protocol):
    """A streaming model's state for one context."""

    def step(self, samples: Samples) -> bytes:
        """Decode one frame, and return its token's bytes. The first comes with the lookahead."""


class StreamingModel(Protocol):
    """A model, with the silence that it needs first and how far its text lags the audio."""

    lead_frames: int
    delay_frames: int

    def stream(self) -> ModelStream: ...


@dataclass
class _Context:
    """The audio of one model context, and how much of it has been decoded."""

    first_frame: int
    pieces: deque[Samples] = field(default_factory=deque)
    fed: int = 0
    taken: int = 0
    flushed: int = 0
    # Where the last silence that was added ends.
    padded: int = 0
    frame: int = 0
    stream: ModelStream | None = None
    # Set by a clear: the frames that earlier commits still need.
    last_frame: int | None = None

    @property
    def is_drained(self) -> bool:
        return self.last_frame is not None and self.frame >= self.last_frame

    def feed(self, samples: Samples) -> None:
        self.pieces.append(samples)
        self.fed += len(samples)

    def take_frame(self) -> Samples:
        count, parts = (self.frame + 1) * FRAME + LOOKAHEAD - self.taken, []
        self.taken += count
        self.frame += 1
        while count:
            piece = self.pieces.popleft()
            parts.append(piece[:count])
            if len(piece) > count:
                self.pieces.appendleft(piece[count:])
            count -= len(parts[-1])
        return np.concatenate(parts)


class StreamingDecoder:
    """An `AudioDecoder` that steps a streaming model. Its positions are frames."""

    is_interim = False
    unsent = ""

    def __init__(self, model: StreamingModel, options: TranscriptionOptions) -> None:
        self._model = model
        self.options = options
        self.num_skipped = 0
        self.languages = [options.language] if options.language else []
        self._contexts = deque([_Context(0)])
        self._end = 0
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._sentence, self._sentence_frame = "", 0
        self._samples_fed = 0

    @property
    def position(self) -> int:
        return self._contexts[0].first_frame + self._contexts[0].frame

    @property
    def backlog(self) -> int:
        return sum(context.fed - context.taken for context in self._contexts)

    def feed(self, samples: Samples) -> None:
        context = self._contexts[-1]
        if len(samples) and not context.fed:
            context.feed(np.zeros(self._model.lead_frames * FRAME, np.float32))
        context.feed(samples)
        self._samples_fed += len(samples)

    def catch_up(self) -> None:
        context = self._contexts[-1]
        if context.fed > context.padded:
            silence = -context.fed % FRAME + (self._model.delay_frames + _FLUSH_FRAMES) * FRAME
            # One frame more, for the lookahead. Without it a commit would never complete.
            context.feed(np.zeros(silence + FRAME, np.float32))
            context.padded = context.fed

    def flush(self) -> int:
        context = self._contexts[-1]
        if context.fed > context.flushed:
            self.catch_up()
            self._end = context.first_frame + context.fed // FRAME - 1
            context.flushed = context.fed
        return self._end

    def discard(self) -> None:
        context = self._contexts[-1]
        if context.fed > context.flushed:
            context.last_frame = self._end - context.first_frame
            self._contexts.append(_Context(context.first_frame + context.fed // FRAME + 1))
            self._retire_contexts()

    def can_look_ahead(self, end: int | None) -> bool:
        return False

    def next_pass(self, end: int | None) -> Resumable[Transcript] | None:
        context = self._contexts[0]
        if context.fed < (context.frame + 1) * FRAME + LOOKAHEAD:
            return None
        return self._decode_frame(context, end)

    def _decode_frame(self, context: _Context, end: int | None) -> Resumable[Transcript]:
        yield from ()
        if context.stream is None:
            context.stream = self._model.stream()
        piece = context.stream.step(context.take_frame())
        is_last = self.position == end
        text = self._utf8.decode(piece, final=is_last)
        self._retire_contexts()
        if self.options.live:
            return Transcript(text, [])
        return self._by_sentence(text, context.frame, is_last)

    def _by_sentence(self, text: str, frame: int, is_last: bool) -> Transcript:
        """Gather a file's text into timed sentences.

        The model gives no timestamps, but a word comes out one delay after it was spoken.
        """
        is_long = frame - self._sentence_frame > _LONGEST_SEGMENT_FRAMES
        has_ended = self._sentence.rstrip().endswith(tuple(".?!。"))
        has_ended |= self._crosses_cut(self._sentence_frame, frame)
        if is_last:
            self._sentence += text
            text = ""
        transcript = Transcript("", [])
        if self._sentence and (is_last or has_ended or (is_long and text[:1].isspace())):
            start, end = self._seconds(self._sentence_frame - 1), self._seconds(frame - 1)
            transcript = Transcript(self._sentence, [Segment(start, end, self._sentence)])
            self._sentence = ""
        if not self._sentence:
            self._sentence_frame = frame
        self._sentence += text
        return transcript

    def _crosses_cut(self, first_frame: int, last_frame: int) -> bool:
        """Whether a requested cut lies between the words of these two frames."""
        first, last = (self._seconds(frame - 1) * RATE for frame in (first_frame, last_frame))
        cuts = self.options.cuts
        return bisect.bisect_right(cuts, first) < bisect.bisect_right(cuts, last)

    def _seconds(self, frame: int) -> float:
        spoken = frame - self._model.lead_frames - self._model.delay_frames
        return min(max(spoken * FRAME, 0), self._samples_fed) / RATE

    def _retire_contexts(self) -> None:
        while self._contexts[0].is_drained:
            self._contexts.popleft()
            self._utf8.reset()
