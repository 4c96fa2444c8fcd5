"""Passes: pieces of transcription that can be paused, and whose decoding can be batched."""

from collections.abc import Generator
from typing import Generic, Protocol, TypeVar

T = TypeVar("T")


class BatchRow(Protocol):
    """A window that is being decoded, a token with each step of the model's batch."""

    is_finished: bool


# A generator that yields wherever something more urgent may take the device. If it yields a row,
# it is resumed only once the batch has finished that row.
Resumable = Generator[BatchRow | None, None, T]


class Pass(Generic[T]):
    """A `Resumable`, and how far it has run."""

    def __init__(self, work: Resumable[T]) -> None:
        self._work = work
        self._row: BatchRow | None = None
        self.has_begun = False
        # Set when it ends.
        self.result: T | None = None

    @property
    def awaited_row(self) -> BatchRow | None:
        """The row that it needs the batch to decode, if any."""
        if self._row is None or self._row.is_finished:
            return None
        return self._row

    @property
    def is_runnable(self) -> bool:
        return self.result is None and self.awaited_row is None

    def advance(self) -> None:
        """Run to the next pause."""
        self.has_begun = True
        try:
            self._row = next(self._work)
        except StopIteration as finished:
            self._row, self.result = None, finished.value
