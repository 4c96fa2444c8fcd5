"""What a download reports as it goes. Importing this does not import huggingface_hub."""

from collections.abc import Callable
from dataclasses import dataclass

from mlxserve.hub.catalog.entry import Entry, Problem


@dataclass(frozen=True)
class PullEvent:
    """The base of every event, with the repository's id as the Hub spells it."""

    name: str


@dataclass(frozen=True)
class PullChecking(PullEvent):
    """Sent several times a second while the configs are fetched for the verdict."""


@dataclass(frozen=True)
class PullJudged(PullEvent):
    """The verdict, sent if there is anything to fetch. The cache is still untouched."""

    entry: Entry
    problem: Problem | None
    download_bytes: int


@dataclass(frozen=True)
class PullWaiting(PullEvent):
    """Sent several times a second while another pull holds the repository's lock."""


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
    """The revision's latest commit is complete on disk."""

    was_up_to_date: bool
    kept_older_revision: bool


PullObserver = Callable[[PullEvent], None]
