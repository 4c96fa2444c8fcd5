"""What a download reports as it goes. Importing this does not import huggingface_hub."""

from collections.abc import Callable
from dataclasses import dataclass

from mlxserve.hub.catalog.entry import Entry, Problem
from mlxserve.protocol.errors import ServeError


class PullCancelledError(ServeError):
    """An observer raises this to stop a download."""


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
    # The memory that loading it will need.
    memory_bytes: int
    # Whether its file names or its index show an MTP head.
    lists_mtp_head: bool


@dataclass(frozen=True)
class DrafterOffered(PullEvent):
    """The verdict on the drafter that will be fetched after its model. It has the drafter's id."""

    kind: str
    size_bytes: int
    download_bytes: int
    # The memory that the model and it need together.
    memory_bytes: int


@dataclass(frozen=True)
class DrafterSkipped(PullEvent):
    """A model's drafter does not come, and the pull goes on. It has the drafter's id."""

    reason: str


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


# The verdict on a model, and on its drafter if one is published.
Verdicts = tuple[PullJudged, DrafterOffered | DrafterSkipped | None]
PullObserver = Callable[[PullEvent], None]
