"""Carries out the scheduler's decisions, one step at a time. One thread owns all of it.

A step launches the next decode before it reads the last one's tokens, so the device works while
Python does. A sequence that has just ended has therefore been fed its last token already: the
cache holds only known tokens, and the one extra token that was sampled is dropped.

A grammar must see the last token before the next is drawn. Then only the forward pass is launched
ahead, and the masks are computed while it runs.
"""

import logging
import time
from dataclasses import dataclass, field

import mlx.core as mx

from mlxserve.core.errors import ServeError
from mlxserve.worker.engine import pace
from mlxserve.worker.engine.batch import NOT_A_NUMBER, Batch, Flight, Sampled
from mlxserve.worker.engine.cache import BatchCache, SoloCache
from mlxserve.worker.engine.marks import choose_marks
from mlxserve.worker.engine.model import Model, Row
from mlxserve.worker.engine.prefix import PrefixCache
from mlxserve.worker.engine.scheduler import Limits, Scheduler
from mlxserve.worker.engine.sequence import Sequence
from mlxserve.worker.engine.traits import measure

log = logging.getLogger(__name__)


@dataclass
class Outcome:
    sampled: list[Sampled] = field(default_factory=list)
    failed: list[tuple[Sequence, Exception]] = field(default_factory=list)


class Engine:
    def __init__(self, model: Model, max_batch: int, cache_bytes: int, prefix_bytes: int) -> None:
        self._model = model
        self.traits = traits = measure(model)
        solo = traits.unbatched_because is not None
        self._new_cache = SoloCache if solo else BatchCache
        self.scheduler = Scheduler(
            Limits(
                max_batch=1 if solo else max_batch,
                cache_bytes=cache_bytes,
                token_bytes=traits.token_bytes,
                state_bytes=traits.state_bytes,
                needs_snapshots=traits.needs_snapshots,
                shares_prefixes=prefix_bytes > 0,
            )
        )
        self.prefixes = PrefixCache(prefix_bytes, traits.needs_snapshots)
        # One prompt's snapshots may take about an eighth of the prefix cache.
        affordable = 0 if solo else prefix_bytes // 8 // max(traits.state_bytes, 1)
        self._marks_limit = min(max(affordable, 3), 8) if prefix_bytes else 1
        self._pace = pace.Pace()
        self._batches: dict[Sequence, Batch] = {}
        self._flights: list[Flight] = []

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running or self._flights)

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def step(self) -> Outcome:
        outcome = Outcome()
        earlier, self._flights = self._flights, []
        try:
            self._retire()
            if not earlier or self._may_run_ahead(earlier):
                if not earlier:
                    self._prefill(outcome)
                passes = [(batch, batch.forward()) for batch in self._arrange()]
                if earlier and any(batch.guided for batch, _ in passes):
                    mx.async_eval([logits for _, logits in passes])
                    self._read(earlier, outcome)
                self._flights = [batch.launch(logits) for batch, logits in passes]
            self._read(earlier, outcome)
        except Exception as error:
            log.debug("a step failed", exc_info=True)
            in_flight = [sequence for flight in earlier for sequence in flight.sequences]
            self._fail([*self.scheduler.running, *in_flight], error, outcome)
        return outcome

    def _may_run_ahead(self, flights: list[Flight]) -> bool:
        """Launching blocks for much of a step. Neither a first token nor a prefill waits for it."""
        if any(not each.generated for flight in flights for each in flight.sequences):
            return False
        running = self.scheduler.running
        return not (self._admit() or any(each.to_prefill for each in running))

    def _retire(self) -> None:
        for sequence in self.scheduler.retire():
            # This also keeps a cancelled prefill, so that the client's retry resumes it.
            self._remember(sequence, with_snapshot=True)
            del self._batches[sequence]

    def _admit(self) -> bool:
        """Start all that may start, each from the longest prefix that is cached."""
        admitted = False
        while sequence := self.scheduler.admit():
            admitted = True
            cache = self._new_cache(self._model)
            self._batches[sequence] = Batch.of(sequence, cache)
            sequence.cached, matched = self.prefixes.restore(sequence.keys[:-1], cache)
            sequence.computed = sequence.cached
            if self.traits.needs_snapshots:
                sequence.marks = choose_marks(sequence, matched, self._marks_limit)
            sequence.admitted_at = sequence.prefilled_at = time.perf_counter()
        return admitted

    def _prefill(self, outcome: Outcome) -> None:
        self._admit()
        began, worked = time.perf_counter(), False
        while True:
            decoding = any(not each.to_prefill for each in self.scheduler.running)
            allowed = pace.SHARED_SECONDS if decoding else pace.ALONE_SECONDS
            now = time.perf_counter()
            if worked and now - began > allowed / 2:
                return
            worked = True
            chunk = self.scheduler.next_chunk(self._pace.chunk_size(allowed))
            if chunk is None:
                return
            sequence, count = chunk
            try:
                if self._model.encode_next(Row(sequence.computed, sequence.media), count):
                    continue
                self._batches[sequence].prefill(count)
            except Exception as error:
                log.debug("a prefill failed", exc_info=True)
                self._fail([sequence], error, outcome)
                continue
            sequence.prefilled_at = time.perf_counter()
            self._pace.record(count, sequence.prefilled_at - now)
            self._remember(sequence, with_snapshot=sequence.computed in sequence.marks)
            self._admit()

    def _arrange(self) -> list[Batch]:
        """Make the batches match the scheduler's groups. Rows are copied only on a change."""
        batches = []
        for group in self.scheduler.decode_groups():
            batch = self._batches[group[0]]
            if set(group) != set(batch.sequences):
                sources: dict[Batch, list[int]] = {}
                for sequence in group:
                    source = self._batches[sequence]
                    sources.setdefault(source, []).append(source.sequences.index(sequence))
                batch = Batch.gather(self._model, sources)
                self._batches.update(dict.fromkeys(group, batch))
            batches.append(batch)
        return batches

    def _read(self, flights: list[Flight], outcome: Outcome) -> None:
        """Empties the list."""
        results = [result for flight in flights for result in flight.read()]
        flights.clear()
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
        self._batches.pop(sequence, None)
        self.scheduler.remove(sequence)

    def _fail(self, sequences: list[Sequence], error: Exception, outcome: Outcome) -> None:
        """A device error can surface late, so nothing that was cached lately is trusted."""
        for sequence in dict.fromkeys(sequences):
            if not sequence.finished:
                outcome.failed.append((sequence, error))
            self._drop(sequence)
        self._flights = []
        self.prefixes.clear()
        # If the device itself is gone this raises too, which ends the worker.
        mx.eval(mx.ones(1) + 1)
