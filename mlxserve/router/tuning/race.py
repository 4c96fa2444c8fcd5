"""Times a few ways to run a model against the present one, and tells a gain from noise.

They take turns, and each round gives a ratio for each workload. So a device that warms up or is
disturbed slows all of them alike, and the spread of the ratios is the noise.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.tuning import Checked, Choices, Gain, Plan, Sample, Workload

MIN_ROUNDS, MAX_ROUNDS = 3, 40
# With fewer degrees of freedom, the noise is so uncertain that hardly any gain would count.
_MIN_FREEDOM = 6
# A smaller difference is not worth a change, however sure it is.
_MIN_DIFFERENCE = 0.02
# In standard errors. A tuning makes about fifty comparisons, of which none should win by luck.
# It takes less to be counted slower, and less again to repeat a win.
SURE, _LIKELY, REPEATED = 3.6, 2.7, 2.0


class Setup(NamedTuple):
    """One way to run the model."""

    choices: Choices
    float16: bool = False


class Bench(Protocol):
    """A model on a device. Each method raises a ServeError if the model fails under a setup."""

    def seconds_spent(self) -> float: ...

    def plan(self) -> Plan: ...

    def check(self, choices: Choices, workloads: list[Workload]) -> Checked: ...

    def measure(self, setup: Setup, workload: Workload) -> Sample: ...

    def verify(self, setup: Setup) -> str | None:
        """Why `mlxserve verify` fails under a setup, or None if it passes."""


@dataclass(eq=False)
class Entrant:
    """A setup in a race, and its samples so far: one a round, for each workload."""

    setup: Setup
    workloads: list[Workload]
    samples: dict[Workload, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    fault: str | None = None


class Outcome(NamedTuple):
    """How a challenger did."""

    gains: list[Gain]
    # What it adds to the peak of memory.
    extra_bytes: int
    fault: str | None

    @property
    def score(self) -> float:
        return sum(math.log(gain.after / gain.before) for gain in self.gains)

    @property
    def wins(self) -> bool:
        """Whether it is faster at something, and slower at nothing."""
        verdicts = {gain.verdict for gain in self.gains}
        return "faster" in verdicts and "slower" not in verdicts and self.score > 0

    @property
    def is_close(self) -> bool:
        """Whether luck could have decided it: by a narrow gain, or by a narrow loss beside one."""
        faster = [gain for gain in self.gains if gain.verdict == "faster"]
        slower = [gain for gain in self.gains if gain.verdict == "slower"]
        return bool(faster) and not any(map(_is_beyond_luck, slower or faster))


@dataclass
class _Series:
    """Log ratios, summed as they come (Welford's method)."""

    count: int = 0
    mean: float = 0.0
    # The sum of their squared distances from the mean.
    squares: float = 0.0

    def add(self, ratio: float) -> None:
        self.count += 1
        distance = ratio - self.mean
        self.mean += distance / self.count
        self.squares += distance * (ratio - self.mean)


class Referee:
    """Runs races on one bench. What each shows of a workload's noise counts in the later ones."""

    def __init__(self, bench: Bench, report: Callable[[float], None]) -> None:
        """After each round, `report` is told what share of the race is over."""
        self._bench, self._report = bench, report
        # For each workload, the series of all challengers so far.
        self._series: dict[Workload, dict[Entrant, _Series]] = defaultdict(dict)

    def race(
        self, present: Setup, challengers: list[Entrant], seconds: float, sureness: float = SURE
    ) -> list[Outcome]:
        """Go on for about this long, or until more rounds could change nothing."""
        began = self._bench.seconds_spent()
        holder = Entrant(present, [])
        running = list(challengers)
        for rounds in range(1, MAX_ROUNDS + 1):
            holder.workloads = list(dict.fromkeys(w for one in running for w in one.workloads))
            turns = [holder, *running]
            # There and back, so that none is always first and fewer processes are started.
            self._run_round(holder, turns if rounds % 2 else turns[::-1])
            running = [one for one in running if not one.fault]
            time_used = (self._bench.seconds_spent() - began) / seconds
            self._report(min(max(time_used, rounds / MAX_ROUNDS), rounds / MIN_ROUNDS, 1))
            if rounds >= MIN_ROUNDS:
                running = [one for one in running if self._may_win(one)]
                is_over = time_used >= 1 and all(map(self._knows_noise, running))
                if is_over or all(map(self._is_exact, running)):
                    break
            if not running:
                break
        return [self._outcome(holder, one, sureness) for one in challengers]

    def _run_round(self, holder: Entrant, turns: list[Entrant]) -> None:
        for one in turns:
            try:
                for workload in one.workloads:
                    one.samples[workload].append(self._bench.measure(one.setup, workload))
            except ServeError as error:
                if one is holder:
                    raise
                one.fault = error.message
        for one in turns:
            if one is holder or one.fault:
                continue
            for workload in one.workloads:
                ratio = _speed(one.samples[workload][-1]) - _speed(holder.samples[workload][-1])
                self._series[workload].setdefault(one, _Series()).add(ratio)

    def _estimate(self, one: Entrant, workload: Workload, sureness: float) -> tuple[float, float]:
        """The mean of a challenger's log ratios, and by how much that may be off."""
        own, every = self._series[workload][one], self._series[workload].values()
        freedom = self._freedom(workload)
        usual = sum(series.squares for series in every) / freedom
        # A few rounds may agree by chance, so their noise is no less than the workload's usual.
        variance = max(own.squares / (own.count - 1), usual)
        return own.mean, _student(sureness, freedom) * math.sqrt(variance / own.count)

    def _freedom(self, workload: Workload) -> int:
        return sum(series.count - 1 for series in self._series[workload].values())

    def _knows_noise(self, one: Entrant) -> bool:
        """Whether enough has been seen of the noise, or else the gain is beyond any doubt."""
        for workload in one.workloads:
            mean, margin = self._estimate(one, workload, SURE)
            if self._freedom(workload) < _MIN_FREEDOM and mean < margin:
                return False
        return True

    def _may_win(self, one: Entrant) -> bool:
        best_cases = [sum(self._estimate(one, workload, SURE)) for workload in one.workloads]
        return min(best_cases) > -_MIN_DIFFERENCE and max(best_cases) > _MIN_DIFFERENCE

    def _is_exact(self, one: Entrant) -> bool:
        margins = [self._estimate(one, workload, SURE)[1] for workload in one.workloads]
        return max(margins) <= _MIN_DIFFERENCE

    def _outcome(self, holder: Entrant, one: Entrant, sureness: float) -> Outcome:
        if one.fault:
            return Outcome([], 0, one.fault)
        gains = []
        extra_bytes = 0
        for workload in one.workloads:
            own = one.samples[workload]
            others = holder.samples[workload][: len(own)]
            mean, margin = self._estimate(one, workload, sureness)
            verdict: Literal["faster", "slower", "same"] = "same"
            if mean > max(margin, _MIN_DIFFERENCE):
                verdict = "faster"
            elif -mean > max(self._estimate(one, workload, _LIKELY)[1], _MIN_DIFFERENCE):
                verdict = "slower"
            before = math.exp(statistics.fmean(map(_speed, others)))
            gains.append(Gain(workload.label, before, before * math.exp(mean), margin, verdict))
            extra_bytes = max(extra_bytes, _peak(own) - _peak(others))
        return Outcome(gains, extra_bytes, None)


def _is_beyond_luck(gain: Gain) -> bool:
    return abs(math.log(gain.after / gain.before)) > 1.5 * gain.noise


def _speed(sample: Sample) -> float:
    return math.log(sample.tokens_per_second)


def _peak(samples: list[Sample]) -> int:
    return max(sample.peak_bytes for sample in samples)


def _student(normal: float, freedom: int) -> float:
    """Student's t for the tail that this many standard deviations leave, to a few percent."""
    return math.sqrt(freedom * math.expm1(normal**2 / (freedom + 0.5)))
