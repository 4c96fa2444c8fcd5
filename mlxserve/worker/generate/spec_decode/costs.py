"""What a step with drafts costs on this device, in plain steps of as many rows."""

import statistics
import time
from collections import Counter, defaultdict, deque

# The tokens that a step may feed to each row. So few kinds of step are soon all measured.
WIDTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
# Past the widest that is measured, each is taken to cost this much more than the one before.
_HOPED_GROWTH = 1.1
_SAMPLES = 5
# A width is measured afresh after this many steps, since contexts and machines change.
_SHELF_LIFE = 1024


class Costs:
    def __init__(self) -> None:
        self._plain: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        # By rows and source of drafts, then by width: when it was last measured, and its ratios.
        self._drafted: defaultdict[tuple[int, str], dict[int, tuple[int, list[float]]]]
        self._drafted = defaultdict(dict)
        self._steps: Counter[int] = Counter()

    def record_plain(self, rows: int, seconds: float) -> None:
        self._steps[rows] += 1
        self._plain[rows].append(seconds)

    def record(self, rows: int, source: str, width: int, seconds: float) -> float:
        self._steps[rows] += 1
        ratio = seconds / max(statistics.median_low(self._plain[rows] or [seconds]), 1e-9)
        ratios = [*self._fresh(rows, source, width), ratio][-_SAMPLES:]
        self._drafted[rows, source][width] = self._steps[rows], ratios
        return ratio

    def of(self, rows: int, source: str) -> dict[int, float]:
        """Nothing, until there is a plain step to compare with."""
        if not self._plain[rows]:
            return {}
        samples = {width: self._fresh(rows, source, width) for width in WIDTHS}
        # A first pass of a new shape may have compiled a kernel, and counts for nothing.
        known = {w: max(statistics.median_low(each), 1) for w, each in samples.items() if each[1:]}
        costs, last, cost = {}, 1, 1.0
        # A step that is far too wide wastes several plain ones, so widths are tried upwards.
        for width in (each for each in WIDTHS if each <= 2 * max(known, default=2)):
            if above := next((each for each in known if each >= width), None):
                cost += (known[above] - cost) * (width - last) / (above - last)
            else:
                cost *= _HOPED_GROWTH
            costs[last := width] = cost
        return costs

    def _fresh(self, rows: int, source: str, width: int) -> list[float]:
        when, ratios = self._drafted[rows, source].get(width, (0, []))
        return ratios if self._steps[rows] - when < _SHELF_LIFE else []


class Stopwatch:
    """Times steps. Those that overlap are timed from one read to the next, once that is steady."""

    def __init__(self) -> None:
        self.start()

    def start(self) -> None:
        self._since, self._ahead, self._spoilt = time.perf_counter(), False, False

    def spoil(self) -> None:
        self._spoilt = True

    def seconds(self) -> float:
        return time.perf_counter() - self._since

    def lap(self, ahead: bool) -> float | None:
        """`ahead` says that the next step was launched before this one was read."""
        seconds = self.seconds() if ahead == self._ahead and not self._spoilt else None
        self.start()
        self._ahead = ahead
        return seconds
