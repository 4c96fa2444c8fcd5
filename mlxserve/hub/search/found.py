"""A search's results. Importing this does not import huggingface_hub."""

from dataclasses import dataclass

from mlxserve.hub.catalog.entry import Problem
from mlxserve.hub.names import ForeignNameError
from mlxserve.protocol.capabilities import TaskName
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.units import format_size

DEFAULT_LIMIT = 10
MAX_LIMIT = 50


@dataclass(frozen=True)
class Found:
    """A model on the Hub, and the verdict on it. A fact that could not be learned is None."""

    id: str
    # In the last 30 days.
    downloads: int
    task: TaskName | None = None
    family: str | None = None
    precision: str | None = None
    size_bytes: int | None = None
    memory_bytes: int | None = None
    # Whether it would run on this machine, with these settings.
    fits: bool | None = None
    # Why it would not.
    problem: Problem | None = None
    # Why there is no verdict.
    unchecked: str | None = None

    @property
    def verdict(self) -> str:
        """In a word or two."""
        if self.problem is None:
            return "fits" if self.fits else "not checked"
        if self.problem.kind == "too_large":
            return "too large"
        return "cannot run" if self.problem.is_fatal else "needs a setting"

    @property
    def summary(self) -> str:
        facts = self.size_bytes and format_size(self.size_bytes), self.task, self.verdict
        return f"{self.id} ({', '.join(fact for fact in facts if fact)})"


@dataclass(frozen=True)
class Results:
    """The models that were found, the best first."""

    models: list[Found]
    # Whether a higher limit would give more.
    has_more: bool = False
    # Why the list may lack some.
    warning: str | None = None


def offers_error(refusal: ForeignNameError, offers: list[Found]) -> ServeError:
    """The error that lists a name's conversions, where nobody can be asked to choose one."""
    listed = "; ".join(offer.summary for offer in offers)
    message = f"{refusal.cause}. Nothing was downloaded: pull one of these by its id: {listed}"
    return ServeError(message, refusal.fault, refusal.field)
