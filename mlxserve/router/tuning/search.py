"""Chooses a model's optimizations, one at a time, on top of those that have won so far.

A candidate is kept if its results are right, it is faster at something by more than the noise and
slower at nothing, and it fits in memory. A second race settles one that was close. All that were
kept then race the defaults, which gives figures that no luck has selected.
"""

from collections.abc import Callable

from msgspec.structs import replace

from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.tuning import (
    Candidate,
    Checked,
    Choices,
    Float16,
    Gain,
    Progress,
    Trial,
    Tuning,
)
from mlxserve.router.tuning.race import REPEATED, Bench, Entrant, Outcome, Referee, Setup
from mlxserve.settings.units import format_size

_DEFAULTS = Setup({})


class Search:
    """One tuning of one model. It reads no clock but the bench's, so tests simulate devices."""

    def __init__(self, bench: Bench, seconds: float, report: Callable[[Progress], None]) -> None:
        """The races share about this many seconds, though each takes a few rounds at least."""
        self._bench, self._report = bench, report
        self._referee = Referee(bench, self._advance)
        self._progress = Progress("loading the model, and sizing its workloads", 0)
        report(self._progress)
        self._plan = plan = bench.plan()
        self._tries_float16 = plan.dtype == "bfloat16"
        self._num_races = len(plan.candidates) + (2 if self._tries_float16 else 1)
        self._race_seconds = seconds / self._num_races
        self._num_begun = 0
        self._choices: Choices = {}
        self._extra_bytes = 0
        self._trials: list[Trial] = []

    def run(self) -> Tuning:
        for name, candidates in self._plan.candidates.items():
            self._begin(f"trying {name}")
            if candidates[0].is_step:
                self._choose_by_steps(name, candidates)
            else:
                self._choose(name, candidates, self._race_seconds)
        self._begin("measuring the result")
        gains = self._confirm()
        in_use = self._bench.check(self._choices, self._plan.workloads).in_use
        return Tuning(
            choices=self._choices,
            in_use=in_use,
            extra_bytes=self._extra_bytes,
            gains=gains,
            trials=self._trials,
            skipped=self._plan.skipped,
            float16=self._try_float16() if self._tries_float16 else None,
        )

    def _begin(self, stage: str) -> None:
        self._num_begun += 1
        self._advance(0, stage)

    def _advance(self, share: float, stage: str | None = None) -> None:
        """Report this share of a race as done. Loading counts as one, and verifying as half."""
        fraction = (self._num_begun + share) / (self._num_races + 1.5)
        # A second race in one stage starts again from nothing.
        fraction = max(fraction, self._progress.fraction)
        self._progress = Progress(stage or self._progress.stage, fraction)
        self._report(self._progress)

    def _choose_by_steps(self, name: str, candidates: list[Candidate]) -> None:
        for candidate in candidates:
            self._choose(name, [candidate], self._race_seconds / len(candidates))
            if self._choices.get(name) != candidate.choice:
                return

    def _choose(self, name: str, candidates: list[Candidate], seconds: float) -> None:
        entrants = []
        right = []
        for candidate in candidates:
            choices = self._choices | {name: candidate.choice}
            if fault := self._check(choices).fault:
                self._trials.append(Trial(name, candidate.description, False, f"wrong: {fault}"))
            else:
                right.append(candidate)
                entrants.append(Entrant(Setup(choices), candidate.workloads))
        if not entrants:
            return
        outcomes = self._referee.race(Setup(self._choices), entrants, seconds)
        best = self._best(entrants, outcomes, seconds)
        for candidate, outcome in zip(right, outcomes, strict=True):
            reason = self._objection(outcome) or "another choice is faster"
            if outcome is best:
                reason = "faster"
            trial = Trial(name, candidate.description, outcome is best, reason, outcome.gains)
            self._trials.append(trial)
            if trial.kept:
                self._choices = self._choices | {name: candidate.choice}
        if best:
            self._extra_bytes += best.extra_bytes

    def _best(
        self, entrants: list[Entrant], outcomes: list[Outcome], seconds: float
    ) -> Outcome | None:
        """The winner's outcome. If it has to race again, that replaces its first in the list."""
        finishers = [index for index, outcome in enumerate(outcomes) if not outcome.fault]
        for index in sorted(finishers, key=lambda index: -outcomes[index].score):
            if outcomes[index].is_close:
                again = Entrant(entrants[index].setup, entrants[index].workloads)
                present = Setup(self._choices)
                (outcomes[index],) = self._referee.race(present, [again], seconds, REPEATED)
            if not self._objection(outcomes[index]):
                return outcomes[index]
        return None

    def _check(self, choices: Choices) -> Checked:
        try:
            return self._bench.check(choices, self._plan.workloads)
        except ServeError as error:
            return Checked(error.message)

    def _objection(self, outcome: Outcome) -> str | None:
        """Why a challenger is not to be kept."""
        if outcome.fault:
            return f"failed: {outcome.fault}"
        slower = [gain.workload for gain in outcome.gains if gain.verdict == "slower"]
        if slower:
            return f"slower at {' and '.join(slower)}"
        if not outcome.wins:
            return "no gain beyond the noise"
        if self._extra_bytes + outcome.extra_bytes > self._plan.spare_bytes:
            return f"needs {format_size(outcome.extra_bytes)} more than --memory-limit has to spare"
        return None

    def _confirm(self) -> list[Gain]:
        """The table of before and after. If the choices do not win again, they are dropped."""
        workloads = self._plan.workloads
        if self._choices:
            tuned = Entrant(Setup(self._choices), workloads)
            (outcome,) = self._referee.race(_DEFAULTS, [tuned], self._race_seconds, REPEATED)
            if not outcome.wins and not outcome.fault:
                # Each has won by itself, so this may be luck too.
                tuned = Entrant(Setup(self._choices), workloads)
                (outcome,) = self._referee.race(_DEFAULTS, [tuned], self._race_seconds, REPEATED)
            self._extra_bytes = 0
            objection = self._objection(outcome)
            if not objection:
                self._extra_bytes = outcome.extra_bytes
                return outcome.gains
            self._choices = {}
            for index, trial in enumerate(self._trials):
                if trial.kept:
                    reason = f"when measured again, {objection}"
                    self._trials[index] = replace(trial, kept=False, reason=reason)
        gains = []
        for workload in workloads:
            speed = self._bench.measure(_DEFAULTS, workload).tokens_per_second
            gains.append(Gain(workload.label, speed, speed, 0, "same"))
        return gains

    def _try_float16(self) -> Float16:
        self._begin("trying --dtype float16")
        narrow = Entrant(Setup(self._choices, float16=True), self._plan.workloads)
        (outcome,) = self._referee.race(Setup(self._choices), [narrow], self._race_seconds)
        if not outcome.wins:
            return Float16(outcome.gains, False, None, outcome.fault)
        self._advance(1, "verifying --dtype float16")
        fault = self._bench.verify(narrow.setup)
        return Float16(outcome.gains, True, fault is None, fault)
