"""What a step with draft tokens costs on this device, in plain steps of the same batch.

On a GPU the cost is a staircase: matrix products change kernel at certain numbers of tokens, and
attention's share grows with the context. So it is measured, by batch size and length of context.
"""

import math
import statistics
from collections import deque
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

# The tokens that a step may feed to each row: few enough that all are soon measured. 5, 11 and 12
# are the last before Metal's quantized products change kernel, which depends on the chip.
WIDTHS = (2, 3, 4, 5, 6, 8, 11, 12, 16, 24, 32)
# In a batch, a pass may also have just this many draft tokens, for one row or a few.
_FEW_DRAFTS = (1, 2, 4, 8, 16)
# A size that is not measured yet is assumed to cost little more than the one before it.
_ASSUMED_GROWTH = 1.07
_SAMPLES = 5
# A size is measured afresh after this many steps, since a machine's load changes.
_EXPIRY_STEPS = 1024


class _Sample(NamedTuple):
    """A drafted step's time, and that of a plain step as it was then known."""

    seconds: float
    plain_seconds: float


class _Measured(NamedTuple):
    """The latest samples of one size, and the number of the step that gave the last."""

    step: int
    samples: list[_Sample]


class StepCosts:
    """The measurements for one batch size and length of context, by the tokens in the pass."""

    def __init__(
        self, widths: tuple[int, ...] = WIDTHS, num_rows: int = 1, pads_rows: bool = False
    ) -> None:
        self._num_rows = num_rows
        sizes = {num_rows * width for width in widths}
        if not pads_rows:
            sizes.update(width for width in widths if width > num_rows)
            sizes.update(num_rows + count for count in _FEW_DRAFTS if count < num_rows)
        self._sizes = sorted(sizes)
        self._plain: deque[float] = deque(maxlen=_SAMPLES)
        # By whether a drafter ran, and by size.
        self._drafted: dict[tuple[bool, int], _Measured] = {}
        self._steps = 0

    def record_plain(self, seconds: float) -> None:
        self._steps += 1
        self._plain.append(seconds)

    def record(self, with_drafter: bool, size: int, seconds: float) -> float:
        """Learn from a step with drafts. Returns its cost."""
        self._steps += 1
        plain = max(statistics.median_low(self._plain or [seconds]), 1e-9)
        samples = [*self._fresh(with_drafter, size), _Sample(seconds, plain)][-_SAMPLES:]
        self._drafted[with_drafter, size] = _Measured(self._steps, samples)
        # A step that took longer than its tokens would in plain steps was held up by something.
        return min(seconds / plain, math.ceil(size / self._num_rows))

    def of(self, with_drafter: bool, explore: bool = True) -> dict[int, float]:
        """The cost of each size that is worth trying. None is, until a plain step is measured.

        With `explore`, that includes the assumed cost of some that are not measured yet.
        """
        if not self._plain:
            return {}
        known = {}
        for size in self._sizes:
            samples = self._fresh(with_drafter, size)
            # A first pass of a new shape may have compiled a kernel, and counts for nothing.
            if len(samples) > 1:
                known[size] = self._cost(samples)
        if not explore:
            return known
        largest = max([*known, self._num_rows, 2])
        costs = {}
        last_size = self._num_rows
        last_cost = 1.0
        for size in self._sizes:
            # A step that is far too wide wastes several plain ones, so sizes are tried upwards.
            if size > 2 * largest and last_size > largest:
                break
            # In a batch, the next size may serve only one of the rows that pay for it.
            assumed = last_cost * _ASSUMED_GROWTH ** (1 / self._num_rows)
            above = [cost for measured, cost in known.items() if measured > size]
            costs[size] = known.get(size) or min([assumed, *above])
            last_size, last_cost = size, costs[size]
        return costs

    def _cost(self, samples: list[_Sample]) -> float:
        # Plain steps go unmeasured while drafting. If the machine slowed down meanwhile, the drafts
        # only seemed expensive, as the next plain steps show.
        plain_now = statistics.median_low(self._plain)
        costs = (seconds / max(plain_then, plain_now) for seconds, plain_then in samples)
        return max(statistics.median_low(costs), 1)

    def _fresh(self, with_drafter: bool, size: int) -> list[_Sample]:
        measured = self._drafted.get((with_drafter, size))
        if measured is None or self._steps - measured.step >= _EXPIRY_STEPS:
            return []
        return measured.samples


class StepTimer:
    """Times decode steps. Those that overlap are timed from one read to the next, once steady."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._batches: object = None
        self._restart(overlapped=False)

    def begin_step(self, batches: Collection[Hashable], overlapped: bool) -> None:
        """Call once the batches are arranged. Moving rows during a step invalidates its time."""
        identities = list(map(hash, batches))
        if not overlapped:
            self._restart(overlapped=False)
        elif batches and identities != self._batches:
            self._is_invalid = True
        self._batches = identities

    def invalidate(self) -> None:
        """Call if this step has other work than decoding."""
        self._is_invalid = True

    def lap(self, overlapped: bool) -> float | None:
        """Call once a step is read, with whether the next was launched before that."""
        steady = overlapped == self._overlapped and not self._is_invalid
        seconds = self._clock() - self._since
        self._restart(overlapped)
        return seconds if steady else None

    def _restart(self, overlapped: bool) -> None:
        self._since = self._clock()
        self._overlapped = overlapped
        self._is_invalid = False
