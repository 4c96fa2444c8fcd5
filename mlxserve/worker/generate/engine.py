"""Carries out the scheduler's decisions, one step at a time. One thread owns all of it.

A step launches the next decode before it reads the last one's tokens, so the device works while
Python does. A sequence that has just ended has therefore been fed its last token already: the
cache holds only known tokens, and the one extra token that was sampled is dropped.

A grammar must see the last token before the next is drawn. Then only the forward pass is launched
ahead, and the masks are computed while it runs. Drafts must see it before the pass, so a step with
drafts is read at once, and the engine stops running ahead when they promise more.
"""

import logging
import time
from dataclasses import dataclass, field

import mlx.core as mx

from mlxserve.core.errors import ServeError
from mlxserve.core.footprint import CACHE_OVERHEAD
from mlxserve.worker import prefill_budget as pace
from mlxserve.worker.generate.batch import Batch, regroup
from mlxserve.worker.generate.kv_cache.attention import GROWTH
from mlxserve.worker.generate.kv_cache.disk.prefetcher import DiskPrefetcher
from mlxserve.worker.generate.kv_cache.disk.tier import DiskTier
from mlxserve.worker.generate.pending import NOT_A_NUMBER, PendingStep, Sampled
from mlxserve.worker.generate.runner import ModelRunner
from mlxserve.worker.generate.scheduler import Limits, Scheduler
from mlxserve.worker.generate.sequence import Sequence
from mlxserve.worker.generate.snapshots import choose_marks, next_turn
from mlxserve.worker.generate.spec_decode.costs import Stopwatch
from mlxserve.worker.generate.spec_decode.policy import Plan
from mlxserve.worker.models.interface import Row

log = logging.getLogger(__name__)

# Encoded pictures may take one part in this many of the prefix cache.
FEATURE_SHARE = 4


@dataclass
class Outcome:
    sampled: list[Sampled] = field(default_factory=list)
    failed: list[tuple[Sequence, Exception]] = field(default_factory=list)


class Engine:
    def __init__(
        self,
        decoder: ModelRunner,
        max_batch: int,
        allowance: int,
        prefix_bytes: int,
        disk: DiskTier | None = None,
        estimated_token_bytes: float = 0,
    ) -> None:
        """The allowance is for sequences, and for as much of the prefix cache as they leave."""
        self._prefix_bytes = prefix_bytes
        self._decoder = decoder
        self.traits = traits = decoder.traits
        solo = traits.unbatched_because is not None
        self.scheduler = Scheduler(
            Limits(
                max_batch=1 if solo else max_batch,
                token_bytes=int(
                    CACHE_OVERHEAD * (estimated_token_bytes if solo else traits.token_bytes)
                ),
                state_bytes=traits.state_bytes,
                needs_snapshots=traits.needs_snapshots,
                shares_prefixes=prefix_bytes > 0,
                headroom=GROWTH,
            ),
            allowance,
        )
        self.prefixes = decoder.new_prefixes(prefix_bytes)
        # One prompt's snapshots may take about an eighth of the prefix cache.
        affordable = 0 if solo else prefix_bytes // 8 // max(traits.state_bytes, 1)
        self._marks_limit = min(max(affordable, 3), 8) if prefix_bytes else 1
        # A library's own cache objects cannot be written out.
        self._disk = disk if prefix_bytes and not solo else None
        self._arrivals = DiskPrefetcher(self.prefixes, self._disk)
        self._speculator = decoder.speculator
        self._stopwatch = Stopwatch()
        self._pace = pace.PrefillBudget()
        self._batches: dict[Sequence, Batch] = {}
        self._flights: list[PendingStep] = []

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.scheduler.running or self._flights)

    @property
    def waiting(self) -> int:
        return len(self._arrivals.waiting) + len(self.scheduler.waiting)

    def add(self, sequence: Sequence) -> None:
        if not self._arrivals.add(sequence):
            self.scheduler.add(sequence)

    def allow(self, size: int) -> None:
        self.scheduler.allowance = size
        self._fit_prefixes()

    def close(self) -> None:
        if self._disk:
            # The last request's end may not have been seen yet.
            self._retire()
            self._disk.close()

    def step(self) -> Outcome:
        outcome = Outcome()
        earlier, self._flights = self._flights, []
        try:
            for sequence in self._arrivals.ready(
                idle=not (self.scheduler.running or self.scheduler.waiting)
            ):
                self.scheduler.add(sequence)
            self._retire()
            if not earlier:
                self._begin(outcome)
            elif self._may_run_ahead(earlier):
                self._launch(self._arrange(), earlier, outcome)
            self._read(earlier, outcome)
        except Exception as error:
            log.debug("a step failed", exc_info=True)
            in_flight = [sequence for flight in earlier for sequence in flight.sequences]
            self._fail([*self.scheduler.running, *in_flight], error, outcome)
        return outcome

    def _begin(self, outcome: Outcome) -> None:
        """A step that starts with nothing in flight."""
        while sequence := self.scheduler.pause():
            # Its tokens are kept, and its draws go by position, so it goes on with the same text.
            self._release(sequence)
            sequence.computed = 0
        if self._prefill(outcome) and self._pace.gathers(self.scheduler.running):
            return
        plan, batches = self._plan(), self._arrange()
        self._stopwatch.start()
        if plan is None:
            self._launch(batches, [], outcome)
            return
        for batch in batches:
            self._take(self._decoder.speculate(batch, plan), outcome)
        rows = [sequence for batch in batches for sequence in batch.sequences]
        self._speculator.record(rows, plan, self._stopwatch.seconds())

    def _launch(self, batches: list[Batch], earlier: list[PendingStep], outcome: Outcome) -> None:
        passes = [(batch, batch.forward()) for batch in batches]
        if earlier and any(batch.guided for batch in batches):
            mx.async_eval([logits for _, logits in passes])
            self._read(earlier, outcome, ahead=True)
        self._flights = [batch.launch(logits) for batch, logits in passes]

    def _may_run_ahead(self, flights: list[PendingStep]) -> bool:
        """Launching blocks for much of a step. Neither a first token nor a prefill waits for it."""
        if any(not each.generated for flight in flights for each in flight.sequences):
            return False
        if self.scheduler.held_bytes > self.scheduler.allowance:
            return False
        running = self.scheduler.running
        return not (self._admit() or any(each.to_prefill for each in running) or self._plan())

    def _plan(self) -> Plan | None:
        if not self._decoder.speculates:
            return None
        return self._speculator.plan(
            [each for each in self.scheduler.running if not each.to_prefill]
        )

    def _retire(self) -> None:
        for sequence in self.scheduler.retire():
            self._speculator.forget(sequence)
            if sequence in self._batches:
                self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        """This also keeps a cancelled prefill, so that the client's retry resumes it."""
        self._fit_prefixes()
        self._remember(sequence, with_snapshot=True)
        del self._batches[sequence]
        if self._disk:
            keys = sequence.keys[: sequence.computed]
            self._disk.save(keys, self.prefixes.stored(keys), next_turn(sequence))

    def _fit_prefixes(self) -> None:
        room = min(max(self.scheduler.allowance - self.scheduler.held_bytes, 0), self._prefix_bytes)
        self.prefixes.resize(room - self._decoder.model.trim(room // FEATURE_SHARE))

    def _admit(self) -> bool:
        """Start all that may start, each from the longest prefix that is cached."""
        admitted = False
        while sequence := self.scheduler.admit():
            admitted = True
            cache = self._decoder.new_cache()
            self._batches[sequence] = Batch.of(sequence, cache)
            sequence.computed, matched = self.prefixes.restore(
                sequence.keys[: sequence.reusable], cache
            )
            if self.traits.needs_snapshots:
                sequence.marks = choose_marks(sequence, matched, self._marks_limit)
            if not sequence.admitted_at:
                sequence.cached = sequence.computed
                sequence.admitted_at = sequence.prefilled_at = time.perf_counter()
        self._fit_prefixes()
        return admitted

    def _prefill(self, outcome: Outcome) -> bool:
        """Says whether there was any to do."""
        self._admit()
        began, worked = time.perf_counter(), False
        while True:
            allowed, now = self._pace.allowance(self.scheduler.running), time.perf_counter()
            if worked and now - began > allowed / 2:
                return True
            chunk = self.scheduler.next_chunk(self._pace.chunk_size(allowed))
            if chunk is None:
                return worked
            (sequence, count), worked = chunk, True
            try:
                if self._decoder.model.encode_next(Row(sequence.computed, sequence.media), count):
                    continue
                self._batches[sequence].prefill(count)
            except Exception as error:
                log.debug("a prefill failed", exc_info=True)
                self._fail([sequence], error, outcome)
                continue
            self._pace.record(count, time.perf_counter() - now)
            if not sequence.generated:
                sequence.prefilled_at = time.perf_counter()
            self._remember(sequence, with_snapshot=sequence.computed in sequence.marks)
            self._admit()

    def _arrange(self) -> list[Batch]:
        """Make the batches match the scheduler's groups."""
        batches = []
        for group in self.scheduler.decode_groups():
            batch = self._batches[group[0]]
            if set(group) != set(batch.sequences):
                batch = regroup(group, self._batches, self._decoder.new_cache)
                self._batches.update(dict.fromkeys(group, batch))
                self._stopwatch.spoil()
            batches.append(batch)
        return batches

    def _read(self, flights: list[PendingStep], outcome: Outcome, ahead: bool = False) -> None:
        """Empties the list."""
        if results := [result for flight in flights for result in flight.read()]:
            flights.clear()
            if seconds := self._stopwatch.lap(ahead or bool(self._flights)):
                self._speculator.costs.record_plain(len(results), seconds)
            self._take(results, outcome)

    def _take(self, results: list[Sampled], outcome: Outcome) -> None:
        for result in results:
            sequence = result.sequence
            if sequence.finished:
                continue
            if result.token == NOT_A_NUMBER:
                cause = (
                    "its logits are not numbers: the weights are damaged, or their type overflows"
                )
                outcome.failed.append((sequence, FloatingPointError(cause)))
                self._drop(sequence)
                self.prefixes.clear()
                continue
            sequence.tokens.append(result.token)
            outcome.sampled.append(result)
            if self._decoder.speculates and sequence in self._batches:
                self._speculator.observe(sequence, result.token)
            try:
                if sequence.guide:
                    sequence.guide.accept(result.token)
            except ServeError as error:
                outcome.failed.append((sequence, error))
                self._drop(sequence)

    def _remember(self, sequence: Sequence, with_snapshot: bool) -> None:
        if sequence.computed:
            batch = self._batches[sequence]
            row = batch.sequences.index(sequence)
            self.prefixes.store(sequence.keys[: sequence.computed], batch.cache, row, with_snapshot)

    def _drop(self, sequence: Sequence) -> None:
        sequence.finished = True
        if batch := self._batches.pop(sequence, None):
            batch.tainted = True
        self._speculator.forget(sequence)
        self.scheduler.remove(sequence)

    def _fail(self, sequences: list[Sequence], error: Exception, outcome: Outcome) -> None:
        """A device error can surface late, so nothing that was cached lately is trusted."""
        for sequence in dict.fromkeys(sequences):
            if not sequence.finished:
                outcome.failed.append((sequence, error))
            self._drop(sequence)
        self._flights = []
        self.prefixes.clear()
        self._decoder.recover(error)
