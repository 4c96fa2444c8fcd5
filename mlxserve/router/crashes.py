"""Keeps a model that crashes again and again from being loaded again and again."""

import time
from collections import Counter
from collections.abc import Hashable

# A request is tried twice, so two crashes can be one request's doing.
_FORGIVEN = 2
_FIRST_SECONDS = 2.0
_LONGEST_SECONDS = 300.0


class Crashes:
    def __init__(self) -> None:
        # Since each model last completed a request.
        self.in_a_row: Counter[Hashable] = Counter()
        self._barred_until: dict[Hashable, float] = {}

    def record(self, model: Hashable) -> None:
        self.in_a_row[model] += 1
        if (excess := self.in_a_row[model] - _FORGIVEN) > 0:
            wait = min(_FIRST_SECONDS * 2 ** min(excess - 1, 16), _LONGEST_SECONDS)
            self._barred_until[model] = time.monotonic() + wait

    def forgive(self, model: Hashable) -> None:
        self.in_a_row.pop(model, None)

    def wait(self, model: Hashable) -> float:
        """The seconds until it may be tried again."""
        return max(self._barred_until.get(model, 0) - time.monotonic(), 0)
