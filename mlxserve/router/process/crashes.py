"""Why a model's worker ended, and exponential backoff for one that keeps crashing."""

import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from mlxserve.hub.catalog.entry import Entry
from mlxserve.settings.changes import needs_reload
from mlxserve.settings.declared import Settings

# A request is tried twice, so two crashes can be one request's doing.
_CRASHES_BEFORE_BACKOFF = 2
_FIRST_SECONDS = 2.0
_MAX_SECONDS = 300.0


@dataclass(frozen=True)
class Failure:
    """Why a model's worker ended, with the state of the files and the settings that it had."""

    reason: str
    stamp: int
    settings: Settings

    def applies_to(self, entry: Entry, settings: Settings) -> bool:
        """Whether a new worker would get the same files and settings, and so fail again."""
        return entry.stamp == self.stamp and not needs_reload(self.settings, settings, entry.task)


class CrashBackoff:
    """Counts each model's consecutive crashes, and says when it may be started again."""

    def __init__(self) -> None:
        # Crashes since each model last completed a request.
        self.in_a_row: Counter[Hashable] = Counter()
        self._retry_at: dict[Hashable, float] = {}

    def record(self, model: Hashable) -> None:
        self.in_a_row[model] += 1
        excess = self.in_a_row[model] - _CRASHES_BEFORE_BACKOFF
        if excess > 0:
            wait = min(_FIRST_SECONDS * 2 ** min(excess - 1, 16), _MAX_SECONDS)
            self._retry_at[model] = time.monotonic() + wait

    def reset(self, model: Hashable) -> None:
        self.in_a_row.pop(model, None)

    def seconds_left(self, model: Hashable) -> float:
        """Return the time until the model may be started again."""
        return max(self._retry_at.get(model, 0) - time.monotonic(), 0)
