"""The engine: continuous batching, one step at a time. A step is schedule, execute, update.

MLX builds a pass as a lazy graph in Python, and then runs it on the device. To keep the device
busy, a pass stays *in flight* when its step returns, and the next step reads it:

- A plain decode step is launched before the last one is read. A sequence that has just ended has
  therefore been fed its last token already, and the one extra token that was sampled is dropped.
- A grammar must see the last token before the next is drawn, so then only the logits run ahead.
- What follows a prefill chunk is built while the chunk runs, and launched once it has been read.
- Draft tokens follow the last token, so a pass that has them is read at once.

No sequence leaves while it is in flight, so nothing is shared before it is known to be finite.
"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from mlxserve.engine.adapter_loader import AdapterLoader
from mlxserve.engine.executor import Executor, LaunchedPass
from mlxserve.engine.kv_cache.damage import spoils_caches
from mlxserve.engine.kv_cache.disk.prefetcher import DiskPrefetcher
from mlxserve.engine.kv_cache.disk.store import DiskStore
from mlxserve.engine.kv_cache.disk.writer import DiskWriter
from mlxserve.engine.kv_cache.near_miss import parting_in_memory
from mlxserve.engine.limits import Limits
from mlxserve.engine.runner import ModelRunner
from mlxserve.engine.sampling.step import NOT_A_NUMBER, Sampled
from mlxserve.engine.scheduler import MemoryNeed, Scheduler
from mlxserve.engine.scheduler_output import SchedulerOutput
from mlxserve.engine.sequence import Sequence
from mlxserve.engine.snapshots import next_turn
from mlxserve.engine.spec_decode.costs import StepTimer
from mlxserve.engine.spec_decode.policy import PLAIN, DraftPlan, Speculator
from mlxserve.engine.spec_decode.replies import ReplyIndex
from mlxserve.engine.step_output import StepOutput, Transition
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.stages import Stage
from mlxserve.system.fault_log import reported

_NAN = "its logits are not numbers: the weights are damaged, or their type overflows"


@dataclass(eq=False)
class _InFlight:
    """A pass that has not been read, with its step's drafts, and when it got the device."""

    launched: LaunchedPass
    drafts: DraftPlan
    began: float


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
        self.runner = runner
        self.prefixes = runner.caches.prefixes
        widths = runner.traits.draft_widths if speculation else ()
        # With the prefix cache off, nothing of a request is kept, so its reply is not indexed.
        replies = ReplyIndex() if widths and limits.prefix_bytes else None
        pads_drafts = not limits.packs_chunks
        self.speculator = Speculator(widths, runner.drafter, replies, pads_drafts)
        self.scheduler = Scheduler(limits, cache_budget, self.speculator, match=self.prefixes.match)
        self.scheduler.idle_adapter_bytes = runner.adapters.bytes_beside
        if max_chunk_tokens := runner.optimizer.policy.max_chunk_tokens:
            self.scheduler.prefill.max_tokens = max_chunk_tokens
        self.preemptions = 0
        # The passes in which prompts were prefilled beside decoding rows.
        self.num_mixed_passes = 0
        self._clock = clock
        self._executor = Executor(runner, limits)
        self._prefetcher = DiskPrefetcher(self.prefixes, disk)
        self._adapters = AdapterLoader(runner.adapters, self.scheduler, self._prefetcher, clock)
        self._writer = DiskWriter(self.prefixes, disk, self._running_prompts) if disk else None
        self._timer = StepTimer(clock)
        self._in_flight: list[_InFlight] = []
        # The prompts that are being prefilled, of which one is the likeliest cause of an error.
        self._suspects: list[Sequence] = []
        self.set_cache_budget(cache_budget)

    @property
    def busy(self) -> bool:
        is_writing = self._writer is not None and self._writer.busy
        return bool(self.num_waiting or self.scheduler.running or is_writing)

    @property
    def num_waiting(self) -> int:
        """How many sequences wait, for the disk or to be admitted."""
        return len(self._prefetcher.waiting) + len(self.scheduler.waiting)

    def need(self) -> MemoryNeed:
        """What the scheduler's `need` says, with the sequences that still wait for the disk."""
        return self.scheduler.need(self._prefetcher.waiting)

    def add(self, sequence: Sequence) -> None:
        self._adapters.note(sequence)
        if not self._prefetcher.add(sequence):
            self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        """Hand a new sequence to the scheduler, once memory has all that is cached of it."""
        if sequence.seeks_near_miss and not sequence.parts_at:
            keys = sequence.keys[: sequence.num_reusable]
            sequence.parts_at = parting_in_memory(self.prefixes, keys)
        self.scheduler.add(sequence)

    def set_cache_budget(self, size: int) -> None:
        """Set the memory for sequences and cached prefixes. A step preempts, if need be."""
        self.scheduler.cache_budget = size
        self._trim_caches()

    def close(self) -> None:
        """Write out what the disk cache still lacks."""
        if self._writer:
            self._read(self._in_flight, StepOutput())
            self._retire()
            self._writer.close()

    def step(self) -> StepOutput:
        """Schedule the next tokens, launch their pass, and read the passes that are due."""
        output = StepOutput()
        were_running = list(self.scheduler.running)
        self._suspects = self._prompts_in_flight()
        try:
            self._poll_disk()
            self._retire()
            if self._adapters.choose(output):
                self._trim_caches()
                self._timer.invalidate()
                self._adapters.advance(output)
            now = self._clock()
            scheduled = self.scheduler.schedule(now, self._sequences_in_flight())
            for sequence in scheduled.preempted:
                output.transitions.append(Transition(sequence, Stage.WAITING, now))
            for sequence in scheduled.admitted:
                output.transitions.append(Transition.after(sequence, sequence.num_computed, now))
            to_read = self._execute(scheduled, output)
            self._read(to_read, output)
            if self._retire() and not self.scheduler.waiting:
                # What they left in the prefix cache must fit, even if no further step comes.
                self._trim_caches()
        except Exception as error:
            self._recover([*were_running, *self.scheduler.running], error, output)
        return output

    # Execute.

    def _execute(self, scheduled: SchedulerOutput, output: StepOutput) -> list[_InFlight]:
        """Launch a step's passes. Returns the passes that should be read now."""
        for sequence in scheduled.preempted:
            self.preemptions += 1
            self._release(sequence)
        if scheduled.admitted:
            self._adapters.drop_idle()
        self._executor.start(scheduled.admitted, scheduled.spare_bytes)
        self._encode_media(scheduled, output)
        self._suspects += scheduled.prefills

        plans = self._executor.plan_passes(scheduled)
        earlier = list(self._in_flight)
        batches = [plan.batch for plan in plans if plan.batch]
        self._timer.begin_step(batches, overlapped=bool(earlier))
        if scheduled.prefills:
            self._timer.invalidate()
        for plan in plans:
            began = self._clock()
            built = self._executor.build(plan, scheduled, device_is_idle=not self._in_flight)
            if self._prompts_in_flight():
                # A chunk is timed by itself, and its buffers must be free to be written in place.
                self._read(self._in_flight, output)
                began = self._clock()
            if any(sequence.needs_mask for sequence in plan.rows):
                # The masks are computed on the CPU, while the device computes the logits.
                self._executor.launch_logits(built)
                self._read(earlier, output, overlapped=True)
            self._in_flight.append(_InFlight(self._executor.launch(built), scheduled.drafts, began))
        if scheduled.drafts is not PLAIN:
            # The next step depends on which drafts are accepted, so this one cannot stay in flight.
            return self._in_flight
        return earlier

    def _encode_media(self, scheduled: SchedulerOutput, output: StepOutput) -> None:
        """Run the encoder for the first chunk that needs it. Chunks with media then wait a step."""
        has_encoded = False
        for sequence in [prompt for prompt in scheduled.prefills if prompt.media]:
            num_tokens = scheduled.num_scheduled_tokens[sequence]
            try:
                if not has_encoded:
                    began, seconds = self._clock(), scheduled.prefill_seconds
                    has_encoded = self._executor.encode_media(sequence, num_tokens, seconds)
                    stage = Stage.MEDIA if has_encoded else Stage.PREFILL
                    output.transitions.append(Transition(sequence, stage, began))
            except Exception as error:
                if spoils_caches(error):
                    self._suspects = [sequence]
                    raise
                reported(error, "an encoder")
                output.fail(sequence, error)
            if has_encoded or sequence.finished:
                scheduled.prefills.remove(sequence)
                del scheduled.num_scheduled_tokens[sequence]

    # Update.

    def _read(self, passes: list[_InFlight], output: StepOutput, overlapped: bool = False) -> None:
        """Read those of these passes that are still in flight, and learn what they cost."""
        passes = [in_flight for in_flight in passes if in_flight in self._in_flight]
        self._in_flight = [in_flight for in_flight in self._in_flight if in_flight not in passes]
        results = []
        for in_flight in passes:
            results.append(self._executor.read(in_flight.launched))
            if in_flight.launched.plan.chunks:
                self._record_prefill(in_flight, output)
        rows = [sequence for in_flight in passes for sequence in in_flight.launched.plan.rows]
        if rows:
            drafts = passes[-1].drafts
            seconds = self._timer.lap(overlapped or bool(self._in_flight))
            self.speculator.record(rows, drafts, seconds)
            if seconds is not None and drafts is PLAIN:
                self.scheduler.prefill.record_decode_step(seconds)
        for in_flight, pass_results in zip(passes, results, strict=True):
            for sampled in pass_results:
                if sampled[-1].token == NOT_A_NUMBER:
                    self._handle_nan(sampled[-1].sequence, in_flight.launched, output)
                elif not sampled[-1].sequence.finished:
                    self._append(sampled, output)

    def _record_prefill(self, in_flight: _InFlight, output: StepOutput) -> None:
        launched, now = in_flight.launched, self._clock()
        context = max(chunk.start for chunk in launched.plan.chunks)
        self.scheduler.prefill.record(launched.num_tokens, now - in_flight.began, context)
        if launched.plan.rows:
            self.num_mixed_passes += 1
        for chunk in launched.plan.chunks:
            output.transitions.append(Transition.after(chunk.sequence, chunk.end, now))

    def _append(self, sampled: list[Sampled], output: StepOutput) -> None:
        """Add one sequence's new tokens to it."""
        sequence = sampled[0].sequence
        for result in sampled:
            sequence.tokens.append(result.token)
            self.speculator.observe(sequence, result.token)
        try:
            for result in sampled:
                output.sampled.append(result)
                if sequence.grammar:
                    sequence.grammar.accept(result.token)
        except ServeError as error:
            output.fail(sequence, error)

    def _handle_nan(self, sequence: Sequence, launched: LaunchedPass, output: StepOutput) -> None:
        """Fail a sequence whose logits are not numbers. What it has shared so far was finite."""
        sequence.is_shareable = False
        had_drafts = launched.has_drafts and sequence in launched.plan.rows
        if had_drafts and sequence.may_draft and not sequence.finished:
            # The cause may be a draft token that the model would have rejected.
            sequence.may_draft = False
            self.scheduler.requeue(sequence)
            self._release(sequence)
        else:
            output.fail(sequence, FloatingPointError(_NAN))

    def _retire(self) -> bool:
        """Let go of the sequences that are done. Returns whether there were any."""
        done = self.scheduler.retire(self._sequences_in_flight())
        for sequence in done:
            if sequence.id in self.runner.caches.batches:
                self._release(sequence)
        return bool(done)

    def _release(self, sequence: Sequence) -> None:
        """Keep a sequence's KV cache, even a cancelled prefill's: the client's retry resumes it."""
        self.speculator.forget(sequence)
        keys = self._executor.release(sequence)
        if self._writer and sequence.reads_cache:
            self._writer.save(keys, next_turn(sequence))

    def _sequences_in_flight(self) -> set[Sequence]:
        return {
            sequence
            for in_flight in self._in_flight
            for sequence in in_flight.launched.plan.sequences
        }

    def _prompts_in_flight(self) -> list[Sequence]:
        return [
            chunk.sequence
            for in_flight in self._in_flight
            for chunk in in_flight.launched.plan.chunks
        ]

    def _trim_caches(self) -> None:
        self._adapters.drop_idle()
        self._executor.trim_caches(self.scheduler.spare_bytes())

    # The disk cache.

    def _poll_disk(self) -> None:
        is_idle = not (self.scheduler.running or self.scheduler.waiting)
        room = self.scheduler.free_bytes if self.num_waiting else 0
        for sequence in self._prefetcher.ready(room, is_idle):
            self._enqueue(sequence)
        if self._writer:
            self._writer.advance(is_idle and not self.num_waiting)

    def _running_prompts(self) -> list[tuple[list[int], int]]:
        saved = [sequence for sequence in self.scheduler.running if sequence.reads_cache]
        return [(sequence.keys, next_turn(sequence)) for sequence in saved]

    # Errors.

    def _recover(self, sequences: list[Sequence], error: Exception, output: StepOutput) -> None:
        """Drop the caches of a step that raised. Sequences that did not cause it start again.

        With no prompt in the step, all sequences fail. With one prompt, it fails. With several,
        none fails, and each is then prefilled without the others.
        """
        reported(error, "a step")
        self._in_flight = []
        sequences = list(dict.fromkeys(sequences))
        suspects = list(dict.fromkeys(self._suspects))
        for sequence in sequences:
            if not suspects or suspects == [sequence]:
                output.fail(sequence, error)
            if sequence in suspects:
                sequence.may_share_prefill = False
            self.speculator.forget(sequence)
            if sequence in self.scheduler.running:
                self.scheduler.requeue(sequence)
        if spoils_caches(error) or not self._salvage_prefixes(sequences):
            for sequence in sequences:
                self._executor.discard(sequence, keep_prefixes=False)
            self.prefixes.clear()
        self.scheduler.retire()
        self.runner.recover(error)

    def _salvage_prefixes(self, sequences: list[Sequence]) -> bool:
        """Drop these sequences' caches. Returns whether the prefixes in them could be kept."""
        with contextlib.suppress(Exception):
            for sequence in sequences:
                self._executor.discard(sequence, keep_prefixes=True)
            return True
        return False
