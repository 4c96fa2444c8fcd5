"""The engine: continuous batching, one step at a time. A step is schedule, execute, update.

The next decode step is launched before the last one's tokens are read, so the device works while
Python does. A sequence that has just ended has therefore been fed its last token already: its KV
cache holds only known tokens, and the one extra token that was sampled is dropped.

A grammar must see the last token before the next is drawn, so then only the forward pass is
launched ahead. Draft tokens follow the last token, so a step that has them is read at once.
"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import mlx.core as mx

from mlxserve.engine.executor import Executor
from mlxserve.engine.failures import spoils_caches
from mlxserve.engine.kv_cache.disk.prefetcher import DiskPrefetcher
from mlxserve.engine.kv_cache.disk.store import DiskStore
from mlxserve.engine.kv_cache.disk.writer import DiskWriter
from mlxserve.engine.limits import Limits
from mlxserve.engine.runner import ModelRunner
from mlxserve.engine.sampling.step import NOT_A_NUMBER, PendingStep, Sampled
from mlxserve.engine.scheduler import Chunk, Scheduler, SchedulerOutput
from mlxserve.engine.sequence import Sequence
from mlxserve.engine.snapshots import next_turn
from mlxserve.engine.spec_decode.costs import StepTimer
from mlxserve.engine.spec_decode.policy import PLAIN, DraftPlan, Speculator
from mlxserve.protocol.errors import ServeError
from mlxserve.system.fault_log import reported

_NAN = "its logits are not numbers: the weights are damaged, or their type overflows"


@dataclass
class StepOutput:
    """The tokens that a step has read, and the sequences that failed in it."""

    sampled: list[Sampled] = field(default_factory=list)
    failed: list[tuple[Sequence, Exception]] = field(default_factory=list)


class Engine:
    """Runs sequences on one model. One thread owns all of it."""

    def __init__(
        self,
        runner: ModelRunner,
        limits: Limits,
        cache_budget: int,
        speculation: bool = True,
        disk: DiskStore | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.runner, self.prefixes, self._clock = runner, runner.caches.prefixes, clock
        widths = runner.traits.draft_widths if speculation else ()
        self.speculator = Speculator(widths, runner.drafter)
        self.scheduler = Scheduler(limits, cache_budget, self.speculator, match=self.prefixes.match)
        self._executor = Executor(runner, caches_prefixes=limits.prefix_bytes > 0)
        self._prefetcher = DiskPrefetcher(self.prefixes, disk)
        self._writer = DiskWriter(self.prefixes, disk, self._running_prompts) if disk else None
        self._timer = StepTimer(clock)
        self._pending: list[PendingStep] = []
        self.preemptions = 0
        self.set_cache_budget(cache_budget)

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self._computing or (self._writer and self._writer.busy))

    @property
    def waiting(self) -> int:
        return len(self._prefetcher.waiting) + len(self.scheduler.waiting)

    @property
    def _computing(self) -> bool:
        return bool(self.scheduler.running or self._pending)

    def add(self, sequence: Sequence) -> None:
        if not self._prefetcher.add(sequence):
            self.scheduler.add(sequence)

    def set_cache_budget(self, size: int) -> None:
        """Set the memory for sequences and cached prefixes. A step preempts, if need be."""
        self.scheduler.cache_budget = size
        self._executor.start([], self.scheduler.spare_bytes())

    def close(self) -> None:
        """Write out what the disk cache still lacks."""
        if self._writer:
            self._retire()
            self._writer.close()

    def step(self) -> StepOutput:
        output, were_running = StepOutput(), list(self.scheduler.running)
        in_flight = [sequence for step in self._pending for sequence in step.rows]
        try:
            self._poll_disk()
            self._retire()
            scheduled = self.scheduler.schedule(self._clock(), in_flight)
            ready = self._execute(scheduled, output)
            self._update(ready, scheduled.drafts, output, overlapped=bool(self._pending))
        except Exception as error:
            self._fail([*were_running, *self.scheduler.running], error, output)
        return output

    def _execute(self, scheduled: SchedulerOutput, output: StepOutput) -> list[PendingStep]:
        """Launch a step's work. Returns the decode steps that should be read now."""
        executor, (earlier, self._pending) = self._executor, (self._pending, [])
        self.preemptions += len(scheduled.preempted)
        for sequence in scheduled.preempted:
            self._release(sequence)
        executor.start(scheduled.admitted, scheduled.spare_bytes)
        for chunk in scheduled.chunks:
            self._prefill(chunk, output)

        batches = executor.arrange(scheduled.passes)
        self._timer.begin_step(batches, overlapped=bool(earlier))
        passes = [executor.decode(batch, scheduled.drafts) for batch in batches]
        if any(row.grammar and row.grammar.binding for own in passes for row in own.rows):
            # The masks are computed on the CPU, while the device runs the passes.
            mx.async_eval([own.output.logits for own in passes])
            self._update(earlier, PLAIN, output, overlapped=True)
            earlier = []
        launched = list(map(executor.sample, passes))
        if scheduled.drafts is not PLAIN:
            return launched
        self._pending = launched
        return earlier

    def _prefill(self, chunk: Chunk, output: StepOutput) -> None:
        (sequence, start, end), began = chunk, self._clock()
        try:
            if self._executor.prefill(chunk):
                self.scheduler.prefill.record(end - start, self._clock() - began, context=start)
        except Exception as error:
            self._fail([sequence], error, output)
        if not sequence.generated:
            sequence.prefilled_at = self._clock()

    def _update(
        self, steps: list[PendingStep], drafts: DraftPlan, output: StepOutput, overlapped: bool
    ) -> None:
        """Read the steps' tokens into their sequences, and learn what the step cost."""
        results = [row for step in steps for row in self._executor.read(step)]
        rows = [sequence for step in steps for sequence in step.rows]
        if rows and (seconds := self._timer.lap(overlapped)) is not None:
            self.speculator.record(rows, drafts, seconds)
            if drafts is PLAIN:
                self.scheduler.prefill.record_decode_step(seconds)
        for sequence, sampled in zip(rows, results, strict=True):
            if sequence.finished:
                continue
            if sampled[-1].token == NOT_A_NUMBER:
                # Attention spreads a NaN to its chunk's earlier tokens, which others may share.
                self._discard(sequence, FloatingPointError(_NAN), output, keep_prefixes=False)
                continue
            for result in sampled:
                sequence.tokens.append(result.token)
                # One that has reached its limit is released before its last token is read.
                if sequence.id in self.runner.caches.batches:
                    self.speculator.observe(sequence, result.token)
            try:
                for result in sampled:
                    output.sampled.append(result)
                    if sequence.grammar:
                        sequence.grammar.accept(result.token)
            except ServeError as error:
                output.failed.append((sequence, error))
                sequence.finished = True

    def _retire(self) -> None:
        for sequence in self.scheduler.retire():
            if sequence.id in self.runner.caches.batches:
                self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        """Keep a sequence's KV cache, even a cancelled prefill's: the client's retry resumes it."""
        self.speculator.forget(sequence)
        keys = self._executor.release(sequence)
        if self._writer:
            self._writer.save(keys, next_turn(sequence))

    def _running_prompts(self) -> list[tuple[list[int], int]]:
        return [(sequence.keys, next_turn(sequence)) for sequence in self.scheduler.running]

    def _poll_disk(self) -> None:
        idle = not (self._computing or self.scheduler.waiting)
        room = self.scheduler.cache_budget - self.scheduler.held_bytes if self.waiting else 0
        for sequence in self._prefetcher.ready(room, idle):
            self.scheduler.add(sequence)
        if self._writer:
            self._writer.advance(idle and not self.waiting)

    def _discard(
        self, sequence: Sequence, error: Exception, output: StepOutput, keep_prefixes: bool
    ) -> None:
        if not sequence.finished:
            output.failed.append((sequence, error))
        sequence.finished = True
        self.scheduler.remove(sequence)
        self.speculator.forget(sequence)
        self._executor.discard(sequence, keep_prefixes)

    def _fail(self, sequences: list[Sequence], error: Exception, output: StepOutput) -> None:
        """End these sequences. Unless the error spoils them, the cached prefixes stay."""
        reported(error, "a step")
        self._pending = []
        if spoils_caches(error) or not self._salvage(sequences, error, output):
            for sequence in sequences:
                self._discard(sequence, error, output, keep_prefixes=False)
            self.prefixes.clear()
        self.runner.recover(error)

    def _salvage(self, sequences: list[Sequence], error: Exception, output: StepOutput) -> bool:
        """End these sequences, and return whether the prefixes in their buffers could be kept."""
        with contextlib.suppress(Exception):
            for sequence in sequences:
                self._discard(sequence, error, output, keep_prefixes=True)
            return True
        return False
