"""The scheduler: decides each step of continuous batching. It holds no arrays and reads no clock.

A sequence waits, is admitted, catches up with its prompt by chunked prefill, and then decodes in a
batch. If the running sequences outgrow their memory, the newest is preempted and waits again.
Only `schedule`, `add`, `retire` and `remove` change anything.
"""

import bisect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from mlxserve.engine import prefill_budget
from mlxserve.engine.limits import Limits
from mlxserve.engine.prefill_budget import FIRST_TOKENS, PrefillBudget, bounded, tiled
from mlxserve.engine.sequence import Sequence, shared_length
from mlxserve.engine.snapshots import choose_positions, chunk_end
from mlxserve.engine.spec_decode.policy import PLAIN, DraftPlan, Speculator

# A shorter shared prefix is not worth waiting for.
MIN_SHARED = 8
# The oldest prompt goes first in one step of this many, so short ones cannot starve it.
FAIR_TURN = 4
# Scoring a prompt takes a logit for each token of a chunk and each of the vocabulary.
SCORED_CHUNK = 128
# Unfused attention's scores may take the first, which is part of PROCESS_BYTES, and up to the
# second out of spare memory.
BASE_SCORE_BYTES = 2**25
MORE_SCORE_BYTES = 2**29


class Chunk(NamedTuple):
    """The positions of one sequence that a prefill pass computes."""

    sequence: Sequence
    start: int
    end: int


@dataclass
class SchedulerOutput:
    """One step, to be carried out in the order of these fields."""

    preempted: list[Sequence] = field(default_factory=list)
    # Each starts with as many tokens from the prefix cache as its `computed` says.
    admitted: list[Sequence] = field(default_factory=list)
    # What is left for the prefix cache and for encoded pictures.
    spare_bytes: int = 0
    chunks: list[Chunk] = field(default_factory=list)
    # Each forward pass, as its groups of rows.
    passes: list[list[list[Sequence]]] = field(default_factory=list)
    drafts: DraftPlan = PLAIN


@dataclass(eq=False)
class Scheduler:
    limits: Limits
    # The memory for sequences, and for as much of the prefix cache as they leave.
    cache_budget: int
    # What drafts and prefill cost on this device. The engine keeps both up to date.
    speculator: Speculator = field(default_factory=Speculator)
    prefill: PrefillBudget = field(default_factory=PrefillBudget)
    # The prefix cache's `match`.
    match: Callable[[list[int]], tuple[int, int]] = lambda keys: (0, 0)
    waiting: list[Sequence] = field(default_factory=list)
    running: list[Sequence] = field(default_factory=list)
    _prefill_steps: int = 0

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=lambda other: other.precedence)

    def remove(self, sequence: Sequence) -> None:
        self.running = [other for other in self.running if other is not sequence]

    def retire(self) -> list[Sequence]:
        """Remove and return the sequences that need no further step."""
        cancelled = [sequence for sequence in self.waiting if sequence.finished]
        self.waiting = [sequence for sequence in self.waiting if not sequence.finished]
        done = [seq for seq in self.running if seq.finished or seq.launched >= seq.max_tokens]
        self.running = [sequence for sequence in self.running if sequence not in done]
        return done + cancelled

    def schedule(self, now: float, in_flight: Collection[Sequence] = ()) -> SchedulerOutput:
        """Decide the next step. `in_flight` are the sequences whose last tokens are unread."""
        output = SchedulerOutput()
        if not in_flight:
            output.preempted = self._preempt()
            output.admitted = [] if output.preempted else self._admit(now)
            output.chunks = self._plan_chunks()
        output.spare_bytes = self.spare_bytes(output.chunks)
        if (in_flight and not self.can_overlap(in_flight)) or self._gathers(output.chunks, now):
            return output
        ending = {seq for seq, _, end in output.chunks if end == seq.prefill_length - 1}
        rows = [seq for seq in self.running if not seq.to_prefill or seq in ending]
        drafts = self.speculator.plan(rows)
        # Draft tokens follow the last token, so they cannot be proposed before it is read.
        if not in_flight or drafts is PLAIN:
            output.passes, output.drafts = self._plan_passes(rows), drafts
        return output

    def can_overlap(self, in_flight: Collection[Sequence]) -> bool:
        """Whether the next decode step may be launched before the last one's tokens are read.

        Not when a first token or a prefill is waiting, since launching blocks for much of a step.
        """
        return (
            all(sequence.generated for sequence in in_flight)
            and not any(sequence.to_prefill for sequence in self.running)
            and self.held_bytes <= self.cache_budget
            and self.next_admission() is None
        )

    def next_admission(self) -> Sequence | None:
        """The sequence that may start next, by priority and then in order of arrival."""
        if len(self.running) >= self.limits.max_batch:
            return None
        first = next((seq for seq in self.waiting if not self._leader_of(seq)), None)
        needed = first and self.limits.bytes_for([*self.running, first], self.limits.headroom)
        return first if (needed or 0) <= self.cache_budget else None

    @property
    def held_bytes(self) -> int:
        return self.limits.bytes_for(self.running)

    def spare_bytes(self, chunks: Collection[Chunk] = ()) -> int:
        """What the running sequences, and these chunks' attention scores, leave for prefixes."""
        pairs = max(((end - start) * end for _, start, end in chunks), default=0)
        scores = max(pairs * self.limits.score_bytes - BASE_SCORE_BYTES, 0)
        return min(max(self.cache_budget - self.held_bytes - scores, 0), self.limits.prefix_bytes)

    def need(self) -> tuple[int, int, float]:
        """The memory for the oldest sequence and for all that could run, and when that one came."""
        queue = sorted(self.running + self.waiting, key=lambda sequence: sequence.precedence)
        counts = 1, self.limits.max_batch
        least, most = (self.limits.bytes_for(queue[:n], self.limits.headroom) for n in counts)
        return least, most, queue[0].arrived_at if queue else 0.0

    def _preempt(self) -> list[Sequence]:
        """Send the newest back to wait. It keeps its tokens, and goes on with the same text."""
        preempted = []
        while self.held_bytes > self.cache_budget:
            newest = max(self.running, key=lambda sequence: sequence.precedence)
            newest.computed, newest.prefill_length = 0, len(newest.tokens)
            self.remove(newest)
            self.add(newest)
            preempted.append(newest)
        return preempted

    def _admit(self, now: float) -> list[Sequence]:
        """Start all that may start, each from the longest prefix that is cached."""
        admitted = []
        while sequence := self.next_admission():
            self.waiting.remove(sequence)
            self.running.append(sequence)
            admitted.append(sequence)
            sequence.computed, matched = self.match(sequence.keys[: sequence.reusable])
            if limit := self.limits.max_snapshots:
                sequence.snapshot_positions = choose_positions(sequence, matched, limit)
            if sequence.admitted_at is None:
                sequence.cached = sequence.computed
                sequence.admitted_at = sequence.prefilled_at = now
        for sequence in self.waiting[: self.limits.max_batch] if self.limits.max_snapshots else ():
            if found := self._leader_of(sequence):
                found[0].snapshot_positions.add(found[1])
        return admitted

    def _leader_of(self, sequence: Sequence) -> tuple[Sequence, int] | None:
        """A running prefill that is about to cache this prompt's start, and how much of it."""
        for leader in self.running if self.limits.prefix_bytes else ():
            ahead = slice(leader.computed, leader.computed + MIN_SHARED)
            if leader.to_prefill >= MIN_SHARED and leader.tokens[ahead] == sequence.tokens[ahead]:
                shared = shared_length(sequence.keys, leader.keys)
                shared = min(shared, sequence.reusable, leader.prompt_length - 1)
                if shared >= ahead.stop:
                    return leader, shared
        return None

    def _streams_wait(self) -> bool:
        """Whether prefill must be brief. Not if it soon ends, and no stream has begun."""
        ready = [sequence for sequence in self.running if not sequence.to_prefill]
        left = sum(sequence.to_prefill for sequence in self.running)
        ends_soon = left <= self.prefill.chunk_size(prefill_budget.ALONE_SECONDS)
        return bool(ready) and (not ends_soon or any(sequence.launched for sequence in ready))

    def _gathers(self, chunks: list[Chunk], now: float) -> bool:
        """Whether to put off the first decode step, so that a burst of prompts starts together."""
        if not chunks or self._streams_wait():
            return False
        began = min(sequence.admitted_at or 0.0 for sequence in self.running)
        return now - began < prefill_budget.ALONE_SECONDS

    def _plan_chunks(self) -> list[Chunk]:
        """Share out this step's time for prefill. A short prompt goes ahead of a long one."""
        behind = [sequence for sequence in self.running if sequence.to_prefill]
        if not behind:
            return []
        self._prefill_steps += 1
        if self._prefill_steps % FAIR_TURN:
            behind.sort(key=lambda sequence: (-sequence.priority, sequence.to_prefill))
        brief = self._streams_wait()
        left = total = self.prefill.shared_seconds() if brief else prefill_budget.ALONE_SECONDS
        chunks: list[Chunk] = []
        for sequence in behind:
            start = sequence.computed
            while start < sequence.prefill_length - 1 and left >= total / 2:
                end = self._chunk_end(sequence, start, left)
                chunks.append(Chunk(sequence, start, end))
                start, left = end, left - self.prefill.seconds(end - start)
        return chunks

    def _chunk_end(self, sequence: Sequence, start: int, seconds: float) -> int:
        size = min(self.prefill.chunk_size(seconds), sequence.prefill_length - 1 - start)
        if not self.prefill.is_measured_at(start):
            size = min(size, FIRST_TOKENS)
        if sequence.next_to_score:
            size = min(size, SCORED_CHUNK)
        if self.limits.score_bytes:
            more = min(max(self.cache_budget - self.held_bytes, 0) // 2, MORE_SCORE_BYTES)
            fitting = bounded(size, start, (BASE_SCORE_BYTES + more) // self.limits.score_bytes)
            size = size if fitting == size else tiled(fitting)
        return chunk_end(sequence, start, start + size, self.limits.snapshots_in_pass)

    def _plan_passes(self, rows: list[Sequence]) -> list[list[list[Sequence]]]:
        # A prompt of one token has no cache yet to join with others, so its first step is alone.
        alone = [[[sequence]] for sequence in rows if len(sequence.tokens) == 1 > sequence.computed]
        groups = self.limits.groups([seq for seq in rows if [[seq]] not in alone])
        return alone + ([groups] if groups and self.limits.one_pass else [[g] for g in groups])
