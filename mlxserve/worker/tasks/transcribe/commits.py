"""The commit queue: splits a stream of audio into items, and says when each is transcribed.

A commit records the position where its item's audio ends, and the item completes when the decoder
has passed that position. Going by time would be wrong: the decoder may be far behind when the
commit arrives, and it may run out of audio too early, or never.
"""

from collections import deque
from collections.abc import Generator
from typing import NamedTuple, Protocol, TypeVar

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

# A commit with more than this left is a recording sent over a socket, and waits its turn.
_URGENT_SAMPLES = 35 * RATE

T = TypeVar("T")
Samples = NDArray[np.float32]
# A pass of the model, which yields wherever something more urgent may take the device.
Resumable = Generator[None, None, T]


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
        self._fed = self._reported = 0
        self._pass: Resumable[Transcript] | None = None
        self.in_mid_pass = False
        self._last_item_with_text = -1
        # How many samples had been fed when a preview was asked for.
        self._preview_at: int | None = None

    def append(self, samples: Samples) -> None:
        self._fed += len(samples)
        self.decoder.feed(samples)

    def preview(self) -> None:
        """Transcribe the open item now, since the speaker has paused and a commit may follow."""
        if not self._commits and self.decoder.is_interim:
            self._drop_pass()
        self.decoder.catch_up()
        self._preview_at = self._fed

    def commit(self) -> None:
        """End the open item."""
        self._preview_at = None
        # A pass that has not begun is planned afresh, to know of this end.
        if not self._commits and (self.decoder.is_interim or not self.in_mid_pass):
            self._drop_pass()
        self._commits.append(Commit(self._open_item, self.decoder.flush(), self._fed))
        self._open_item += 1

    def clear(self) -> None:
        """Discard the open item."""
        self._preview_at = None
        if not self._commits:
            self._drop_pass()
        self.decoder.discard()
        self._open_item += 1

    @property
    def urgent(self) -> bool:
        """Whether a live speaker is waiting for a commit, which preempts other work."""
        if not self.decoder.options.live:
            return False
        if not self._commits:
            return self._preview_at is not None and self.decoder.backlog <= _URGENT_SAMPLES
        return self._commits[0].fed - self._reported <= _URGENT_SAMPLES

    def has_work(self) -> bool:
        """Whether `step` has anything to do. It plans the next pass, but runs none of it."""
        if self._pass is None and not self._head_is_decoded():
            self._pass = self.decoder.next_pass(self._commits[0].end if self._commits else None)
        if self._preview_at is not None:
            return True
        unreported = self._fed - self.decoder.backlog > self._reported
        return self._pass is not None or self._head_is_decoded() or unreported

    def step(self) -> list[SpeechEvent]:
        """Run the current pass to its next pause, and return the events that are due."""
        events: list[SpeechEvent] = []
        has_pass = self.has_work() and self._pass is not None
        if not has_pass and not self._commits and self._preview_at is not None:
            events.append(Preview(self._preview_at, self.decoder.unsent))
            self._preview_at = None
        if self._pass is not None:
            try:
                self.in_mid_pass = True
                next(self._pass)
            except StopIteration as finished:
                self._drop_pass()
                events += self._deltas(finished.value)
        if (done := self._fed - self.decoder.backlog) > self._reported:
            self._reported = done
            events.append(Progress(done))
        while self._pass is None and self._head_is_decoded():
            languages = list(self.decoder.languages)
            item = self._commits.popleft().item
            skipped_seconds = self.decoder.num_skipped / RATE
            events.append(Completed(item, next(iter(languages), None), languages, skipped_seconds))
        return events

    def _drop_pass(self) -> None:
        self._pass, self.in_mid_pass = None, False

    def _head_is_decoded(self) -> bool:
        return bool(self._commits) and self.decoder.position >= self._commits[0].end

    def _deltas(self, transcript: Transcript) -> list[TranscriptDelta]:
        item = self._commits[0].item if self._commits else self._open_item
        text = transcript.text if item == self._last_item_with_text else transcript.text.lstrip()
        if not text:
            return []
        self._last_item_with_text = item
        return [TranscriptDelta(item, text, transcript.segments)]
