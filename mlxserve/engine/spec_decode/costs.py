"""What a step with draft tokens costs on this device, in plain steps of the same batch.

On a GPU the cost is a staircase: matrix products change kernel at certain numbers of tokens, and
attention's share grows with the context. So it is measured, by batch size and length of context.
"""

import statistics
from collections import deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

# The tokens that a step may feed to each row: few enough that all are soon measured. 5, 11 and 12
# are the last before Metal's quantized products change kernel, which depends on the chip.
WIDTHS = (2, 3, 4, 5, 6, 8, 11, 12, 16, 24, 32)
# A width that is not measured yet is hoped to lie on the same stair as the one before it.
_HOPED_GROWTH = 1.07
_SAMPLES = 5
# A width is measured afresh after this many steps, since a machine's load changes.
_EXPIRY_STEPS = 1024


class _Sample(NamedTuple):
    """A drafted step's time, and that of a plain step as it was then known."""

    seconds: float
    plain_seconds: float


@dataclass
class StepCosts:
    """The measurements for one batch size and length of context."""

    widths: tuple[int, ...] = WIDTHS
    # The widest that is tried before any is measured.
    first_width: int = 4
    _plain: deque[float] = field(default_factory=lambda: deque(maxlen=_SAMPLES))
    # By whether a drafter ran, and by width: the step at which it was last measured, and how.
    _drafted: dict[tuple[bool, int], tuple[int, list[_Sample]]] = field(default_factory=dict)
    _steps: int = 0

    def record_plain(self, seconds: float) -> None:
        self._steps += 1
        self._plain.append(seconds)

    def record(self, with_drafter: bool, width: int, seconds: float) -> float:
        """Learn from a step with drafts. Returns its cost."""
        self._steps += 1
        plain = max(statistics.median_low(self._plain or [seconds]), 1e-9)
        samples = [*self._fresh(with_drafter, width), _Sample(seconds, plain)][-_SAMPLES:]
        self._drafted[with_drafter, width] = self._steps, samples
        # A step that took longer than its tokens would one by one was held up by something else.
        return min(seconds / plain, width)

    def of(self, with_drafter: bool, explore: bool = True) -> dict[int, float]:
        """The cost of each width that is worth trying. None is, until a plain step is measured.

        With `explore`, that includes the hoped cost of some that are not measured yet.
        """
        if not self._plain:
            return {}
        samples = {width: self._fresh(with_drafter, width) for width in self.widths}
        # A first pass of a new shape may have compiled a kernel, and counts for nothing.
        known = {w: self._cost(own) for w, own in samples.items() if own[1:]}
        if not explore:
            return known
        widest = max(known, default=self.first_width // 2)
        costs, last, cost = {}, 1, 1.0
        for width in self.widths:
            # A step that is far too wide wastes several plain ones, so widths are tried upwards.
            if width > 2 * widest and last > widest:
                break
            above = (known[measured] for measured in known if measured > width)
            cost = known.get(width) or min([cost * _HOPED_GROWTH, *above])
            costs[last := width] = cost
        return costs

    def _cost(self, samples: list[_Sample]) -> float:
        # Plain steps go unmeasured while drafting. If the machine slowed down meanwhile, the drafts
        # only seemed dear, as the next plain steps show.
        plain_now = statistics.median_low(self._plain)
        costs = (seconds / max(plain_then, plain_now) for seconds, plain_then in samples)
        return max(statistics.median_low(costs), 1)

    def _fresh(self, with_drafter: bool, width: int) -> list[_Sample]:
        when, samples = self._drafted.get((with_drafter, width), (0, []))
        return samples if self._steps - when < _EXPIRY_STEPS else []


class StepTimer:
    """Times decode steps. Those that overlap are timed from one read to the next, once steady."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._batches: object = None
        self._restart(overlapped=False)

    def begin_step(self, batches: Collection[Hashable], overlapped: bool) -> None:
        """Call once the batches are arranged. Moving rows in mid-flight spoils a measurement."""
        identities = list(map(hash, batches))
        if not overlapped:
            self._restart(overlapped=False)
        elif batches and identities != self._batches:
            self._spoilt = True
        self._batches = identities

    def spoil(self) -> None:
        """Call if this step has other work than decoding."""
        self._spoilt = True

    def lap(self, overlapped: bool) -> float | None:
        """Call once a step is read, with whether the next was launched before that."""
        steady = overlapped == self._overlapped and not self._spoilt
        seconds = self._clock() - self._since
        self._restart(overlapped)
        return seconds if steady else None

    def _restart(self, overlapped: bool) -> None:
        self._since, self._overlapped, self._spoilt = self._clock(), overlapped, False
