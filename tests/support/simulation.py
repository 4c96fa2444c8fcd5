"""Runs the scheduler on a device whose passes cost what a test says. No model runs."""

from typing import NamedTuple

from mlxserve.engine.limits import Limits
from mlxserve.engine.scheduler import Scheduler
from mlxserve.engine.sequence import Sequence
from mlxserve.engine.spec_decode.policy import PLAIN, Speculator


class Device(NamedTuple):
    fixed: float
    per_token: float
    # A mixture of experts reads only a few of them for a single token.
    single_token: float | None = None

    def seconds(self, tokens, context=0):
        if tokens == 1 and self.single_token:
            return self.single_token
        return self.fixed + tokens * self.per_token


DEVICES = {
    "160 ms a pass": Device(0.160, 0.001),
    "a small chip": Device(0.025, 0.003),
    "a large model on a large chip": Device(0.100, 0.008),
    "a small model on a large chip": Device(0.006, 0.0002),
    "a mixture of experts": Device(0.090, 0.0006, single_token=0.012),
}


class Simulation:
    """Plays the engine's part, on a clock of its own."""

    def __init__(self, seconds, limits=None, cache_budget=2**40, widths=(), speculator=None):
        """`seconds` gives the time of a pass from its tokens and its context."""
        self._seconds, self.now = seconds, 0.0
        speculator = speculator or Speculator(widths)
        self.scheduler = Scheduler(limits or Limits(32), cache_budget, speculator)
        # Each step's output, each pass's tokens and time, and when decoding rows got tokens.
        self.outputs, self.passes, self.pass_seconds, self.token_times = [], [], [], []
        self.chunk_sizes = []
        self._unrecorded = None

    def add(self, prompt, max_tokens=10**6):
        sequence = Sequence(tokens=list(prompt), max_tokens=max_tokens)
        self.scheduler.add(sequence)
        return sequence

    def run_until(self, sequence, generated):
        began = self.now
        while sequence.num_generated < generated:
            self.step()
        return self.now - began

    def step(self):
        scheduler = self.scheduler
        scheduler.retire()
        output = scheduler.schedule(self.now)
        self.outputs.append(output)
        self._record_prefill()
        rows = [row for group in output.decode_groups for row in group]
        if scheduler.limits.mixes_steps:
            self._pass(output, rows, output.prefills)
        else:
            for prompt in output.prefills:
                self._pass(output, [], [prompt])
            self._pass(output, rows, [])

    def _pass(self, output, rows, prompts):
        if not rows and not prompts:
            return
        self._record_prefill()
        counts = output.num_scheduled_tokens
        drafts = self._propose(output.drafts, rows)
        num_tokens = sum(counts[prompt] for prompt in prompts)
        num_tokens += sum(1 + len(drafts[row]) for row in rows)
        context = max(sequence.num_computed for sequence in prompts or rows)
        seconds = self.drafting_seconds(output.drafts, rows) + self._seconds(num_tokens, context)
        self.now += seconds
        self.passes.append(num_tokens)
        self.pass_seconds.append(seconds)
        for prompt in prompts:
            self.chunk_sizes.append(counts[prompt])
            prompt.advance(counts[prompt] - 1)
            if prompt.num_computed + 1 == prompt.prefill_length:
                self._sample(prompt, [])
            else:
                prompt.advance(1)
        if prompts:
            self._unrecorded = num_tokens, seconds, context
        if rows:
            self._decode(output, drafts, None if prompts else seconds)
        # As in the engine, the step after a pass with no token is decided before that is timed.
        if rows or any(prompt.num_generated for prompt in prompts):
            self._record_prefill()

    def drafting_seconds(self, plan, rows):
        """The time that proposing takes. Looking tokens up takes none."""
        return 0

    def next_token(self, row):
        """Every row says its prompt again, so that its n-gram drafts are right."""
        return row.tokens[row.num_generated]

    def _propose(self, plan, rows):
        drafts = {row: [] for row in rows}
        for proposer in plan.proposers if rows else []:
            proposed = proposer.propose(rows, plan.counts(proposer, rows))
            for row, tokens in zip(rows, proposed, strict=True):
                drafts[row] += tokens
        return drafts

    def _decode(self, output, drafts, seconds):
        self.token_times.append(self.now)
        for row, tokens in drafts.items():
            self._sample(row, tokens)
        self.scheduler.speculator.record(list(drafts), output.drafts, seconds)
        if seconds and output.drafts is PLAIN:
            self.scheduler.prefill.record_decode_step(seconds)

    def _sample(self, row, drafts):
        row.drafted += len(drafts)
        for draft in [*drafts, None]:
            token = self.next_token(row)
            row.tokens.append(token)
            row.advance(1)
            self.scheduler.speculator.observe(row, token)
            if token != draft:
                break
            row.accepted += 1

    def _record_prefill(self):
        if self._unrecorded:
            self.scheduler.prefill.record(*self._unrecorded)
            self._unrecorded = None
