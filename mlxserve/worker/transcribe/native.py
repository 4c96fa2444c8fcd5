"""The decoder for a model that streams by nature. Its positions are rows, of 80 ms each.

The context carries on from one item into the next. Decoded rows cannot be taken back, so a clear
starts a new run, which begins once the commits of the last one have drained.
"""

import codecs
from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from mlxserve.core.speech import RATE, Segment, TranscriptionOptions
from mlxserve.worker.transcribe.commits import Pass, Said, Samples

ROW = 1280
# The spectrogram looks this far ahead, so a row appears only with the start of the next.
LOOKAHEAD = 40
# The silence after an item, beyond the model's delay, that brings its last words out.
_FLUSH_ROWS = 11
_LONGEST_SEGMENT_ROWS = 100


class Stream(Protocol):
    def step(self, samples: Samples) -> bytes:
        """Take one row's samples, the first time with the lookahead, and give its token's text."""


class Streamer(Protocol):
    lead_rows: int
    delay_rows: int

    def stream(self) -> Stream: ...


@dataclass
class _Run:
    first_row: int
    pieces: deque[Samples] = field(default_factory=deque)
    fed: int = 0
    taken: int = 0
    flushed: int = 0
    row: int = 0
    stream: Stream | None = None
    # Set by a clear: the rows that earlier commits still need.
    last_row: int | None = None

    def feed(self, samples: Samples) -> None:
        self.pieces.append(samples)
        self.fed += len(samples)

    def take_row(self) -> Samples:
        count, parts = (self.row + 1) * ROW + LOOKAHEAD - self.taken, []
        self.taken += count
        self.row += 1
        while count:
            piece = self.pieces.popleft()
            parts.append(piece[:count])
            if len(piece) > count:
                self.pieces.appendleft(piece[count:])
            count -= len(parts[-1])
        return np.concatenate(parts)


class NativeDecoder:
    guesses = False

    def __init__(self, streamer: Streamer, options: TranscriptionOptions) -> None:
        self._streamer = streamer
        self.options = options
        self.language = options.language
        self._runs = deque([_Run(0)])
        self._end = 0
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._sentence, self._sentence_row = "", 0
        self._heard = 0

    @property
    def position(self) -> int:
        return self._runs[0].first_row + self._runs[0].row

    @property
    def backlog(self) -> int:
        return sum(run.fed - run.taken for run in self._runs)

    def feed(self, samples: Samples) -> None:
        run = self._runs[-1]
        if len(samples) and not run.fed:
            run.feed(np.zeros(self._streamer.lead_rows * ROW, np.float32))
        run.feed(samples)
        self._heard += len(samples)

    def flush(self) -> int:
        run = self._runs[-1]
        if run.fed > run.flushed:
            silence = -run.fed % ROW + (self._streamer.delay_rows + _FLUSH_ROWS) * ROW
            self._end = run.first_row + (run.fed + silence) // ROW
            # One row more, for the lookahead. Without it the commit would never complete.
            run.feed(np.zeros(silence + ROW, np.float32))
            run.flushed = run.fed
        return self._end

    def discard(self) -> None:
        run = self._runs[-1]
        if run.fed > run.flushed:
            run.last_row = self._end - run.first_row
            self._runs.append(_Run(run.first_row + run.fed // ROW + 1))
            self._retire_runs()

    def next_pass(self, end: int | None) -> Pass[Said] | None:
        run = self._runs[0]
        return self._decode_row(run, end) if run.fed >= (run.row + 1) * ROW + LOOKAHEAD else None

    def _decode_row(self, run: _Run, end: int | None) -> Pass[Said]:
        yield from ()
        run.stream = run.stream or self._streamer.stream()
        piece = run.stream.step(run.take_row())
        last = self.position == end
        text = self._utf8.decode(piece, final=last)
        said = Said(text, []) if self.options.live else self._by_sentence(text, run.row, last)
        self._retire_runs()
        return said

    def _by_sentence(self, text: str, row: int, last: bool) -> Said:
        """The model states no times. A word comes out one delay after it was spoken."""
        long = row - self._sentence_row > _LONGEST_SEGMENT_ROWS
        ended = self._sentence.rstrip().endswith(tuple(".?!。")) or (long and text[:1].isspace())
        if last:
            self._sentence, text = self._sentence + text, ""
        said = Said("", [])
        if self._sentence and (last or ended):
            span = self._seconds(self._sentence_row - 1), self._seconds(row - 1)
            said, self._sentence = Said(self._sentence, [Segment(*span, self._sentence)]), ""
        if not self._sentence:
            self._sentence_row = row
        self._sentence += text
        return said

    def _seconds(self, row: int) -> float:
        spoken = row - self._streamer.lead_rows - self._streamer.delay_rows
        return min(max(spoken * ROW, 0), self._heard) / RATE

    def _retire_runs(self) -> None:
        while (run := self._runs[0]).last_row is not None and run.row >= run.last_row:
            self._runs.popleft()
            self._utf8.reset()
