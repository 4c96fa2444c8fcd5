"""The commit queue: splits a stream of audio into items, and says when each is transcribed.

A commit records the position where its item's audio ends, and the item completes when the decoder
has passed that position. Going by time would be wrong: the decoder may be far behind when the
commit arrives, and it may run out of audio too early, or never.
"""

from collections import deque
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from mlxserve.protocol.transcription import (
    RATE,
    Completed,
    Preview,
    Progress,
    Segment,
    SpeechEvent,
    TranscriptDelta,
    TranscriptionOptions,
)
from mlxserve.worker.tasks.transcribe.passes import BatchRow, Pass, Resumable

# A commit with more than this left is a recording sent over a socket, and waits its turn.
_URGENT_SAMPLES = 35 * RATE

Samples = NDArray[np.float32]


class Transcript(NamedTuple):
    """The new text that one pass gives."""

    text: str
    segments: list[Segment]


class AudioDecoder(Protocol):
    """Buffers one stream's audio, and plans the passes that transcribe it.

    Positions are in the decoder's own units, and only grow.
    """

    options: TranscriptionOptions
    # The languages of the item that it last transcribed, in the order heard.
    languages: list[str]
    # How many audible samples it has skipped, having found no speech in them.
    num_skipped: int
    # Whether the planned pass gives only an interim result, which a commit makes useless.
    is_interim: bool

    @property
    def position(self) -> int:
        """How far the transcript is final."""

    @property
    def backlog(self) -> int:
        """How many buffered samples it still needs."""

    @property
    def unsent(self) -> str:
        """The words that it has heard in the open item, but is not yet sure enough of to send."""

    def feed(self, samples: Samples) -> None: ...

    def catch_up(self) -> None:
        """Plan passes over all of the open item, which a commit with no more audio can reuse."""

    def flush(self) -> int:
        """End the open item, and give the position that it ends at."""

    def discard(self) -> None:
        """Forget the open item."""

    def can_look_ahead(self, end: int | None) -> bool:
        """Whether `next_pass` has another pass, which need not wait for those under way."""

    def next_pass(self, end: int | None) -> Resumable[Transcript] | None:
        """The next pass up to a commit's `end`, or else on the open item. None if none is due."""


class Commit(NamedTuple):
    """An item whose audio is complete."""

    item: int
    end: int
    # How many samples had been fed by then.
    fed: int


class CommitQueue:
    """One connection's or file's items, which complete in order."""

    def __init__(self, decoder: AudioDecoder) -> None:
        self.decoder = decoder
        self._commits: deque[Commit] = deque()
        self._open_item = 0
        self._num_fed = self._num_reported = 0
        # In the order of their audio, all of one item. They may end in any order.
        self._passes: deque[Pass[Transcript]] = deque()
        self._last_item_with_text = -1
        # How many samples had been fed when a preview was asked for.
        self._preview_at: int | None = None

    def append(self, samples: Samples) -> None:
        self._num_fed += len(samples)
        self.decoder.feed(samples)

    def preview(self) -> None:
        """Transcribe the open item now, since the speaker has paused and a commit may follow."""
        if not self._commits and self.decoder.is_interim:
            self._passes.clear()
        self.decoder.catch_up()
        self._preview_at = self._num_fed

    def commit(self) -> None:
        """End the open item."""
        self._preview_at = None
        # A pass that has not begun is planned afresh, to know of this end.
        if self._passes and not self._commits:
            is_useless = self.decoder.is_interim or not self._passes[-1].has_begun
            if is_useless:
                self._passes.pop()
        self._commits.append(Commit(self._open_item, self.decoder.flush(), self._num_fed))
        self._open_item += 1

    def clear(self) -> None:
        """Discard the open item."""
        self._preview_at = None
        if not self._commits:
            self._passes.clear()
        self.decoder.discard()
        self._open_item += 1

    @property
    def urgent(self) -> bool:
        """Whether a live speaker is waiting for a commit, which preempts other work."""
        if not self.decoder.options.live:
            return False
        if not self._commits:
            return self._preview_at is not None and self.decoder.backlog <= _URGENT_SAMPLES
        return self._commits[0].fed - self._num_reported <= _URGENT_SAMPLES

    @property
    def rows(self) -> list[BatchRow]:
        """The rows that it needs the batch to decode."""
        return [each.awaited_row for each in self._passes if each.awaited_row is not None]

    @property
    def num_windows(self) -> int:
        """How many of its passes hold a window's memory."""
        return sum(1 for each in self._passes if each.has_begun and each.result is None)

    @property
    def is_about_to_begin(self) -> bool:
        """Whether its next step begins a pass."""
        upcoming = self._runnable_pass()
        return upcoming is not None and not upcoming.has_begun

    @property
    def in_mid_pass(self) -> bool:
        """Whether its next step continues a pass."""
        upcoming = self._runnable_pass()
        return upcoming is not None and upcoming.has_begun

    def has_work(self) -> bool:
        """Whether it can step, or is waiting for the batch."""
        return self.can_step() or bool(self._passes)

    def can_step(self) -> bool:
        """Whether `step` has anything to do. It plans the next pass, but runs none of it."""
        if not self._passes:
            if self._head_is_decoded():
                return True
            self._plan_pass()
        if self._is_preview_due:
            return True
        return self._runnable_pass() is not None or self._num_done > self._num_reported

    def can_look_ahead(self) -> bool:
        return self.decoder.can_look_ahead(self._end)

    def look_ahead(self) -> None:
        """Add the next window's pass to those that are waiting for the batch."""
        self._plan_pass()

    def step(self) -> list[SpeechEvent]:
        """Run a pass to its next pause, and return the events that are due."""
        events: list[SpeechEvent] = []
        upcoming = self._runnable_pass() if self.can_step() else None
        if self._is_preview_due:
            assert self._preview_at is not None
            events.append(Preview(self._preview_at, self.decoder.unsent))
            self._preview_at = None
        if upcoming is not None:
            upcoming.advance()
        while self._passes and (transcript := self._passes[0].result) is not None:
            self._passes.popleft()
            events += self._deltas(transcript)
        if self._num_done > self._num_reported:
            self._num_reported = self._num_done
            events.append(Progress(self._num_done))
        while not self._passes and self._head_is_decoded():
            languages = list(self.decoder.languages)
            item = self._commits.popleft().item
            skipped_seconds = self.decoder.num_skipped / RATE
            events.append(Completed(item, next(iter(languages), None), languages, skipped_seconds))
        return events

    @property
    def _end(self) -> int | None:
        """Where the item that is being transcribed ends, if it has been committed."""
        return self._commits[0].end if self._commits else None

    @property
    def _is_preview_due(self) -> bool:
        return self._preview_at is not None and not self._passes and not self._commits

    @property
    def _num_done(self) -> int:
        return self._num_fed - self.decoder.backlog

    def _plan_pass(self) -> None:
        work = self.decoder.next_pass(self._end)
        if work is not None:
            self._passes.append(Pass(work))

    def _runnable_pass(self) -> Pass[Transcript] | None:
        return next((each for each in self._passes if each.is_runnable), None)

    def _head_is_decoded(self) -> bool:
        return bool(self._commits) and self.decoder.position >= self._commits[0].end

    def _deltas(self, transcript: Transcript) -> list[TranscriptDelta]:
        item = self._commits[0].item if self._commits else self._open_item
        text = transcript.text
        if item != self._last_item_with_text:
            text = text.lstrip()
        if not text:
            return []
        self._last_item_with_text = item
        return [TranscriptDelta(item, text, transcript.segments)]
