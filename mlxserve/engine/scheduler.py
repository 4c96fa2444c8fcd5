"""The scheduler: decides each step of continuous batching. It holds no arrays and reads no clock.

A step is a number of tokens for each sequence. A prompt gets a chunk of many, a decoding sequence
gets one, and one with drafts gets a few. A sequence waits, is admitted with what the prefix cache
has of its prompt, and runs until it is done. If the running sequences outgrow their memory, the
newest is preempted and waits again.

Only `schedule`, `add`, `requeue`, `retire` and `remove` change anything.
"""

import bisect
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from mlxserve.engine import prefill_budget
from mlxserve.engine.limits import Limits
from mlxserve.engine.prefill_budget import FIRST_TOKENS, MIN_TOKENS, PrefillBudget, bounded, tiled
from mlxserve.engine.scheduler_output import SchedulerOutput
from mlxserve.engine.sequence import Sequence, shared_length
from mlxserve.engine.snapshots import choose_positions, chunk_end
from mlxserve.engine.spec_decode.policy import PLAIN, Speculator
from mlxserve.engine.traits import BASE_SCORE_BYTES
from mlxserve.engine.working_memory import WorkingMemory

# A shorter shared prefix is not worth waiting for.
MIN_SHARED = 8
# The oldest prompt goes first in one step of this many, so short ones cannot starve it.
FAIR_TURN = 4
# A burst of prompts may slow down this many of a stream's first tokens.
BURST_STEPS = 4
# Of a step that has prefill, draft tokens may take this share.
DRAFT_SHARE = 1 / 16
# Scoring a prompt takes a whole row of logits for each token, so a step scores few.
MAX_SCORED_TOKENS = 128
# A pass that wants no logits skips the model's last layer. For a chunk longer than this, that saves
# more than a pass for the prompt's last token costs.
LONG_CHUNK = 512


class MemoryNeed(NamedTuple):
    """What the sequences ask of the front, which shares out the memory."""

    # For the first in the queue alone, and for all that could run together.
    min_bytes: int
    max_bytes: int
    # When that first one arrived.
    arrived_at: float


@dataclass(eq=False)
class Scheduler:
    """The waiting and the running sequences, and the policy that moves them on."""

    limits: Limits
    # The memory for sequences, and for as much of the prefix cache as they leave.
    cache_budget: int
    # What drafts and prefill cost on this device. The engine keeps both up to date.
    speculator: Speculator = field(default_factory=Speculator)
    prefill: PrefillBudget = field(default_factory=PrefillBudget)
    # The prefix cache's `match`.
    match: Callable[[list[int]], tuple[int, int]] = lambda keys: (0, 0)
    # The memory of the LoRA adapters that none of these sequences uses.
    idle_adapter_bytes: Callable[[list[Sequence]], int] = lambda running: 0
    waiting: list[Sequence] = field(default_factory=list)
    running: list[Sequence] = field(default_factory=list)
    _num_prefill_steps: int = 0

    def add(self, sequence: Sequence) -> None:
        sequence.came_in_burst = all(other.num_generated <= 1 for other in self.running)
        bisect.insort(self.waiting, sequence, key=lambda other: other.precedence)

    def remove(self, sequence: Sequence) -> None:
        self.running = [other for other in self.running if other is not sequence]

    def requeue(self, sequence: Sequence) -> None:
        """Send a running sequence back to wait. It keeps its tokens, so its text is the same."""
        sequence.num_computed = 0
        sequence.prefill_length = len(sequence.tokens)
        self.remove(sequence)
        self.add(sequence)

    def retire(self, in_flight: Collection[Sequence] = ()) -> list[Sequence]:
        """Remove and return the sequences that are done, once their last pass has been read."""
        done = [seq for seq in self.running if seq.is_done and seq not in in_flight]
        cancelled = [sequence for sequence in self.waiting if sequence.is_done]
        self.running = [sequence for sequence in self.running if sequence not in done]
        self.waiting = [sequence for sequence in self.waiting if not sequence.is_done]
        return done + cancelled

    def schedule(self, now: float, in_flight: Collection[Sequence] = ()) -> SchedulerOutput:
        """Decide the next step. `in_flight` are the sequences of a pass that has not been read."""
        output = SchedulerOutput()
        if not in_flight:
            output.preempted = self._preempt()
            if not output.preempted:
                output.admitted = self._admit(now)
        self._mark_forks()
        memory = WorkingMemory(self.limits, self.free_bytes)
        if not in_flight or self.can_overlap(in_flight):
            self._schedule_tokens(output, memory, may_draft=not in_flight)
        output.spare_bytes = self.spare_bytes(memory.bytes_for(output, self.running))
        return output

    # Queries, which change nothing.

    def can_overlap(self, in_flight: Collection[Sequence]) -> bool:
        """Whether the next step may be built before the last one is read."""
        if self.sequence_bytes > self.cache_budget or self.next_admission() is not None:
            return False
        if any(sequence.is_done for sequence in self.running):
            return False
        prefills = [sequence for sequence in self.running if sequence.num_to_prefill]
        unread = [sequence for sequence in in_flight if sequence.has_unread_token]
        if not all(sequence.may_share_prefill for sequence in prefills):
            return False
        if not unread:
            # The vision tower's time would be counted as that of the chunk in flight.
            return not any(item.end > seq.num_computed for seq in prefills for item in seq.media)
        # Launching a pass blocks for much of a step, and the unread tokens would wait that long.
        # So they never wait for a chunk, and a sequence's first token does not wait at all.
        return not prefills and all(sequence.num_generated for sequence in unread)

    def next_admission(self) -> Sequence | None:
        """The sequence that may start now, if any."""
        first = self.next_in_line()
        if first is None or (first.adapter and not first.adapter.is_loaded):
            return None
        adapters = {sequence.adapter for sequence in [*self.running, first]}
        if len(adapters) > 1 and not all(adapter.can_mix for adapter in adapters if adapter):
            return None
        return first

    def next_in_line(self) -> Sequence | None:
        """The first that waits, by priority and then by arrival, if there is room for it."""
        if len(self.running) >= self.limits.max_batch:
            return None
        first = next((seq for seq in self.waiting if not self._leader_of(seq)), None)
        if first is None:
            return None
        needed = self.limits.bytes_for([*self.running, first], self.limits.headroom)
        if needed > self.cache_budget:
            return None
        return first

    @property
    def sequence_bytes(self) -> int:
        """The memory that the running sequences take."""
        return self.limits.bytes_for(self.running)

    @property
    def free_bytes(self) -> int:
        return max(self.cache_budget - self.sequence_bytes, 0)

    def spare_bytes(self, working_bytes: int = 0) -> int:
        """What the running sequences, and a step that needs so much, leave for cached prefixes."""
        taken = working_bytes + self.idle_adapter_bytes(self.running)
        return min(max(self.free_bytes - taken, 0), self.limits.prefix_bytes)

    def need(self, coming: Collection[Sequence] = ()) -> MemoryNeed:
        """The memory for the running and waiting sequences, and for these that are yet to come."""
        queue = sorted([*self.running, *self.waiting, *coming], key=lambda seq: seq.precedence)
        if not queue:
            return MemoryNeed(0, 0, 0.0)
        min_bytes = self.limits.bytes_for(queue[:1], self.limits.headroom)
        max_bytes = self.limits.bytes_for(queue[: self.limits.max_batch], self.limits.headroom)
        return MemoryNeed(min_bytes, max_bytes, queue[0].arrived_at)

    # Who runs.

    def _preempt(self) -> list[Sequence]:
        preempted = []
        while self.sequence_bytes > self.cache_budget:
            newest = max(self.running, key=lambda sequence: sequence.precedence)
            self.requeue(newest)
            preempted.append(newest)
        return preempted

    def _admit(self, now: float) -> list[Sequence]:
        """Start all that may start, each from the longest prefix that is cached."""
        admitted = []
        while sequence := self.next_admission():
            self.waiting.remove(sequence)
            self.running.append(sequence)
            admitted.append(sequence)
            sequence.is_shareable = True
            sequence.num_computed, num_matched = self.match(sequence.keys[: sequence.num_reusable])
            if self.limits.max_snapshots:
                limit = self.limits.max_snapshots
                sequence.snapshot_positions = choose_positions(sequence, num_matched, limit)
            if sequence.admitted_at is None:
                sequence.num_cached = sequence.num_computed
                sequence.admitted_at = now
        return admitted

    def _mark_forks(self) -> None:
        """A prompt that waits for another's prefill needs a snapshot where the two diverge."""
        if not self.limits.max_snapshots:
            return
        for sequence in self.waiting[: self.limits.max_batch]:
            found = self._leader_of(sequence)
            if found:
                leader, num_shared = found
                leader.snapshot_positions.add(num_shared)

    def _leader_of(self, sequence: Sequence) -> tuple[Sequence, int] | None:
        """A running prefill that is about to cache this prompt's start, and how much of it."""
        if not self.limits.prefix_bytes:
            return None
        for leader in self.running:
            min_gain = MIN_SHARED
            if self.limits.max_snapshots and leader.num_computed > leader.num_cached:
                # Without a snapshot at the fork, all that the leader has computed is lost too.
                min_gain = 1
            if leader.num_to_prefill < min_gain or not leader.is_shareable:
                continue
            ahead = slice(leader.num_computed, leader.num_computed + min_gain)
            if leader.tokens[ahead] != sequence.tokens[ahead]:
                continue
            num_shared = shared_length(sequence.keys, leader.keys)
            num_shared = min(num_shared, sequence.num_reusable, leader.prompt_length - 1)
            if num_shared >= ahead.stop:
                return leader, num_shared
        return None

    # How many tokens each one gets.

    def _schedule_tokens(
        self, output: SchedulerOutput, memory: WorkingMemory, may_draft: bool
    ) -> None:
        """Give each decoding row its tokens, and prompts as many as the step still has time for."""
        rows = [sequence for sequence in self.running if not sequence.num_to_prefill]
        prompts = self._prompts_in_turn()
        max_tokens = 0
        max_decode_tokens = math.inf
        if prompts:
            output.prefill_seconds = self._prefill_seconds(prompts, rows)
            max_tokens = self.prefill.chunk_size(output.prefill_seconds)
        shares_pass = bool(prompts) and self.limits.mixes_steps
        if shares_pass:
            # Beside a chunk a pass is bound by arithmetic, so drafts displace prompt tokens.
            max_decode_tokens = len(rows) + max_tokens * DRAFT_SHARE
        drafts = self.speculator.plan(rows, max_decode_tokens)
        if drafts is not PLAIN and not may_draft:
            # Draft tokens follow the last token, so they have to wait until it is read.
            return
        if shares_pass:
            max_tokens -= sum(map(drafts.width_of, rows))
        output.drafts = drafts
        output.decode_groups = self.limits.groups(rows)
        output.num_scheduled_tokens = {sequence: drafts.width_of(sequence) for sequence in rows}
        if prompts:
            output.max_score_bytes = memory.max_score_bytes(prompts)
            self._schedule_chunks(prompts, min(max_tokens, memory.max_tokens()), output)
            memory.drop_snapshots_that_do_not_fit(output)

    def _schedule_chunks(
        self, prompts: list[Sequence], max_tokens: int, output: SchedulerOutput
    ) -> None:
        # However slow the device, every step makes progress on some prompt.
        num_tokens_left = max(max_tokens, MIN_TOKENS)
        for sequence in prompts:
            num_tokens = self._chunk_size(sequence, num_tokens_left, output)
            output.prefills.append(sequence)
            output.num_scheduled_tokens[sequence] = sequence.last_chunk_size = num_tokens
            num_tokens_left -= num_tokens
            if not self.limits.packs_chunks:
                num_tokens_left -= self.prefill.tokens_for_a_pass()
            if sequence.next_to_score:
                num_tokens_left = min(num_tokens_left, MAX_SCORED_TOKENS - num_tokens)
            if num_tokens_left < MIN_TOKENS:
                break

    def _prompts_in_turn(self) -> list[Sequence]:
        """The sequences that need prefill. A short prompt goes ahead of a long one."""
        prompts = [sequence for sequence in self.running if sequence.num_to_prefill]
        if not prompts:
            return []
        self._num_prefill_steps += 1
        if self._num_prefill_steps % FAIR_TURN:
            prompts.sort(key=lambda sequence: (-sequence.priority, sequence.num_to_prefill))
        if not prompts[0].may_share_prefill:
            return prompts[:1]
        return [sequence for sequence in prompts if sequence.may_share_prefill]

    def _prefill_seconds(self, prompts: list[Sequence], streams: list[Sequence]) -> float:
        """How long this step may take. It is brief if streams are waiting for their next token."""
        if not streams:
            return prefill_budget.ALONE_SECONDS
        # A burst of prompts goes on at full speed, if the first of them have only just begun to
        # stream and the rest will soon follow.
        if all(prompt.came_in_burst for prompt in prompts):
            num_steps = BURST_STEPS - max(stream.num_sampled for stream in streams)
            num_tokens = sum(prompt.num_to_prefill for prompt in prompts)
            if num_tokens <= num_steps * self.prefill.chunk_size(prefill_budget.ALONE_SECONDS):
                return prefill_budget.ALONE_SECONDS
        return self.prefill.shared_seconds(self.limits.mixes_steps)

    def _chunk_size(self, sequence: Sequence, max_tokens: int, output: SchedulerOutput) -> int:
        start = sequence.num_computed
        size = min(max_tokens, sequence.num_to_prefill)
        if not self.prefill.is_measured_at(start):
            size = min(size, FIRST_TOKENS)
        if sequence.next_to_score:
            size = min(size, MAX_SCORED_TOKENS)
        if self.limits.score_bytes and not self.limits.attends_by_block:
            # This family's attention cannot be tiled, so its scores bound the whole chunk.
            fitting = bounded(size, start, output.max_score_bytes // self.limits.score_bytes)
            if fitting < size:
                size = tiled(fitting)
        pictures = (item for item in sequence.media if item.bidirectional)
        if any(item.start < start + size and start < item.end for item in pictures):
            # Such a picture needs a mask, of a byte for each pair of tokens.
            size = bounded(size, start, BASE_SCORE_BYTES)
        if size == sequence.num_to_prefill and size > 1 and not self._wants_logits(size, output):
            size -= 1
        return chunk_end(sequence, start, start + size, self.limits.snapshots_in_pass) - start

    def _wants_logits(self, size: int, output: SchedulerOutput) -> bool:
        """Whether a prompt's last chunk takes its last token too, or leaves it to be decoded."""
        if not self.limits.mixes_steps:
            return False
        return size <= LONG_CHUNK or bool(output.decode_groups)
