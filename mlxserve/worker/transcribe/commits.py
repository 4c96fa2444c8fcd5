"""The commit queue.

A commit is a position, not a moment. It records where its item's sound ends, and the item completes
when the decoder has passed that place: not when the commit arrives, and not when the decoder runs
dry, which it may do too early, or never.
"""

from collections import deque
from collections.abc import Generator
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from mlxserve.core.speech import (
    RATE,
    Completed,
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
# Work that pauses wherever something more urgent may take the device.
Pass = Generator[None, None, T]


class Said(NamedTuple):
    text: str
    segments: list[Segment]


class Decoder(Protocol):
    """Positions are in the decoder's own units, and only grow."""

    options: TranscriptionOptions
    language: str | None
    # Whether a pass over an open item is only a guess, which a commit makes useless.
    guesses: bool

    @property
    def position(self) -> int: ...

    @property
    def backlog(self) -> int:
        """How many samples it holds that it is not done with."""

    def feed(self, samples: Samples) -> None: ...

    def flush(self) -> int:
        """End the open item, and give the position that it ends at."""

    def discard(self) -> None:
        """Forget the open item."""

    def next_pass(self, end: int | None) -> Pass[Said] | None:
        """Work towards a commit's end and not past it, or else on the open item, if it has any."""


class Commit(NamedTuple):
    item: int
    end: int
    # How many samples had been fed by then.
    fed: int


class CommitQueue:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self._commits: deque[Commit] = deque()
        self._open_item = 0
        self._fed = self._reported = 0
        self._pass: Pass[Said] | None = None
        self.in_mid_pass = False
        self._last_heard = -1

    def append(self, samples: Samples) -> None:
        self._fed += len(samples)
        self.decoder.feed(samples)

    def commit(self) -> None:
        # A pass that has not begun is planned afresh, to know of this end.
        if not self._commits and (self.decoder.guesses or not self.in_mid_pass):
            self._drop_pass()
        self._commits.append(Commit(self._open_item, self.decoder.flush(), self._fed))
        self._open_item += 1

    def clear(self) -> None:
        if not self._commits:
            self._drop_pass()
        self.decoder.discard()
        self._open_item += 1

    @property
    def urgent(self) -> bool:
        if not self.decoder.options.live or not self._commits:
            return False
        return self._commits[0].fed - self._reported <= _URGENT_SAMPLES

    def has_work(self) -> bool:
        if self._pass is None and not self._head_is_decoded():
            self._pass = self.decoder.next_pass(self._commits[0].end if self._commits else None)
        unreported = self._fed - self.decoder.backlog > self._reported
        return self._pass is not None or self._head_is_decoded() or unreported

    def step(self) -> list[SpeechEvent]:
        events: list[SpeechEvent] = []
        if self.has_work() and self._pass is not None:
            try:
                self.in_mid_pass = True
                next(self._pass)
            except StopIteration as finished:
                self._drop_pass()
                events += self._heard(finished.value)
        if (done := self._fed - self.decoder.backlog) > self._reported:
            self._reported = done
            events.append(Progress(done))
        while self._pass is None and self._head_is_decoded():
            events.append(Completed(self._commits.popleft().item, self.decoder.language))
        return events

    def _drop_pass(self) -> None:
        self._pass, self.in_mid_pass = None, False

    def _head_is_decoded(self) -> bool:
        return bool(self._commits) and self.decoder.position >= self._commits[0].end

    def _heard(self, said: Said) -> list[TranscriptDelta]:
        item = self._commits[0].item if self._commits else self._open_item
        text = said.text if item == self._last_heard else said.text.lstrip()
        if not text:
            return []
        self._last_heard = item
        return [TranscriptDelta(item, text, said.segments)]
