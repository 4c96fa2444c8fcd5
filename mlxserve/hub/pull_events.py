"""What a download reports as it goes. Importing this does not import huggingface_hub."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class PullEvent:
    """The base of every event, with the repository's id as the Hub spells it."""

    name: str


@dataclass(frozen=True)
class PullTooLarge(PullEvent):
    """The model will not fit in the memory limit. It is downloaded all the same."""

    needed_bytes: int
    limit_bytes: int


@dataclass(frozen=True)
class PullWaiting(PullEvent):
    """Another pull holds the repository's lock, and this one is about to wait for it."""


@dataclass(frozen=True)
class PullStarted(PullEvent):
    """The transfer of the missing files begins, or resumes from `received_bytes`."""

    file_count: int
    total_bytes: int
    received_bytes: int


@dataclass(frozen=True)
class PullProgress(PullEvent):
    """Sent several times a second during the transfer, even if nothing has arrived."""

    received_bytes: int


@dataclass(frozen=True)
class PullFinished(PullEvent):
    """The latest revision is complete on disk."""

    was_up_to_date: bool
    kept_older_revision: bool


PullObserver = Callable[[PullEvent], None]
