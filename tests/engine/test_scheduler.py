"""The policy, with no model."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from mlxserve.engine.limits import Limits
from mlxserve.engine.prefill_budget import MIN_TOKENS
from mlxserve.engine.scheduler import FAIR_TURN, Scheduler
from mlxserve.engine.sequence import Sequence, shared_length


def scheduled(*lengths, max_batch=8, cache_bytes=10**9, **limits):
    scheduler = Scheduler(
        Limits(max_batch, token_bytes=1, lone_token_bytes=1, **limits), cache_bytes
    )
    sequences = [Sequence(tokens=[row] * n, max_tokens=9) for row, n in enumerate(lengths)]
    for sequence in sequences:
        scheduler.add(sequence)
    scheduler._admit(now=0)
    return scheduler, sequences


def test_sequences_past_the_batch_size_wait_their_turn():
    scheduler, (first, second, third, fourth) = scheduled(5, 5, 5, 5, max_batch=2)
    assert scheduler.running == [first, second]
    first.finished = True
    assert scheduler.retire() == [first]
    assert (scheduler.schedule(now=0).admitted, scheduler.waiting) == ([third], [fourth])


def test_admission_counts_padding():
    assert len(scheduled(500, 10, cache_bytes=999)[0].running) == 1
    assert len(scheduled(500, 10, cache_bytes=1000)[0].running) == 2


def test_a_small_sequence_does_not_overtake_one_that_waits_for_memory():
    scheduler, sequences = scheduled(10, 5000, 10, cache_bytes=1000)
    assert scheduler.waiting == sequences[1:]


def test_one_that_has_no_memory_asks_for_it():
    scheduler, (oldest, _) = scheduled(5000, 10, cache_bytes=1)
    assert (scheduler.running, scheduler.need()) == ([], (5000, 5010, oldest.arrived_at))


def test_a_short_request_is_not_padded_to_a_long_context():
    scheduler, (agent, title, other, chat) = scheduled(50_000, 30, 40_000, 700)
    for sequence in scheduler.running:
        sequence.num_computed = sequence.prompt_length - 1
    assert scheduler.schedule(now=0).decode_groups == [[title, chat], [other], [agent]]
    scheduler.limits = replace(scheduler.limits, attends_by_block=False)
    assert scheduler.schedule(now=0).decode_groups == [[title, chat], [other, agent]]


def test_a_short_prompt_goes_first_but_cannot_starve_a_long_one():
    scheduler, (long, short) = scheduled(5000, 50)
    scheduler.prefill.chunk_size = lambda seconds: 100
    turns = [scheduler.schedule(now=0).num_scheduled_tokens for _ in range(FAIR_TURN)]
    assert turns == [{short: 50, long: 50}] * (FAIR_TURN - 1) + [{long: 100}]


def test_decoding_rows_and_prompts_share_a_steps_tokens():
    scheduler, (stream, short, long) = scheduled(20, 30, 5000)
    stream.num_computed = 19
    scheduler.prefill.chunk_size = lambda seconds: 128
    assert scheduler.schedule(now=0).num_scheduled_tokens == {stream: 1, short: 30, long: 97}


def test_a_chunk_ends_at_a_snapshot_only_if_none_can_be_taken_inside_a_pass():
    for in_pass, expected in ((True, 128), (False, 30)):
        scheduler, (sequence,) = scheduled(500, snapshots_in_pass=in_pass)
        sequence.num_computed, sequence.snapshot_positions = 40, {40, 70, 300}
        assert scheduler.schedule(now=0).num_scheduled_tokens == {sequence: expected}


def test_a_prompts_last_token_is_left_to_decode_where_logits_would_cost_a_chunk_more():
    def first_chunk(length, **limits):
        scheduler, (sequence,) = scheduled(length, **limits)
        scheduler.prefill.record(2048, 0.1)
        return scheduler.schedule(now=0).num_scheduled_tokens[sequence]

    assert [first_chunk(1), first_chunk(512), first_chunk(513)] == [1, 512, 512]
    assert [first_chunk(1, mixes_steps=False), first_chunk(9, mixes_steps=False)] == [1, 8]


@given(st.lists(st.integers(0, 1)), st.lists(st.integers(0, 1)))
def test_shared_length(first, second):
    equal = [count for count in range(len(first) + 1) if first[:count] == second[:count]]
    assert shared_length(first, second) == max(equal)


class Machine(RuleBasedStateMachine):
    """It plays the engine, and a front that grants at least what the oldest sequence needs."""

    def __init__(self):
        super().__init__()
        self.scheduler = Scheduler(
            Limits(4, 1, 1, recurrent_bytes=5, headroom=2, max_snapshots=3), 0
        )
        self.offered, self.all, self.retired = 0, [], []

    @rule(start=st.integers(0, 2), length=st.integers(1, 60), limit=st.integers(1, 12))
    def arrive(self, start, length, limit):
        self.all.append(Sequence(tokens=[start] * length, max_tokens=limit))
        self.scheduler.add(self.all[-1])

    @rule(index=st.integers(0, 9))
    def cancel(self, index):
        for sequence in self.all[index : index + 1]:
            sequence.finished = True

    @rule(size=st.integers(0, 300))
    def offer(self, size):
        self.offered = size

    @rule(budget=st.integers(MIN_TOKENS, 40))
    def step(self, budget):
        scheduler = self.scheduler
        self.retired += scheduler.retire()
        scheduler.cache_budget = max(self.offered, scheduler.need()[0])
        scheduler.prefill.chunk_size = lambda seconds: budget
        output = scheduler.schedule(now=0)
        for preempted in output.preempted:
            assert all(other.arrived_at <= preempted.arrived_at for other in scheduler.running)
        assert scheduler.sequence_bytes <= scheduler.cache_budget
        counts = output.num_scheduled_tokens
        rows = [row for group in output.decode_groups for row in group]
        assert sorted(map(id, counts)) == sorted(map(id, rows + output.prefills))
        assert sum(counts[sequence] for sequence in output.prefills) <= budget
        for sequence in output.prefills:
            assert 0 < counts[sequence] <= sequence.num_to_prefill
        for sequence in rows:
            assert (sequence.num_computed, counts[sequence]) == (len(sequence.tokens) - 1, 1)
        for sequence, count in counts.items():
            sequence.advance(count)
            if sequence.has_unread_token:
                sequence.tokens.append(9)

    @invariant()
    def every_sequence_is_in_one_place(self):
        places = self.scheduler.waiting + self.scheduler.running + self.retired
        assert sorted(map(id, places)) == sorted(map(id, self.all))
        assert len(self.scheduler.running) <= 4

    @invariant()
    def questions_have_no_effects(self):
        def state():
            return repr(self.scheduler), [repr(vars(sequence)) for sequence in self.all]

        before, scheduler = state(), self.scheduler
        scheduler.need(), scheduler.next_admission(), scheduler.spare_bytes()
        scheduler.can_overlap(scheduler.running)
        assert state() == before

    def teardown(self):
        for _ in range(200 * len(self.all)):
            if len(self.retired) < len(self.all):
                self.step(40)
        assert len(self.retired) == len(self.all)
        assert all(
            sequence.finished or sequence.num_generated == sequence.max_tokens
            for sequence in self.all
        )


TestScheduler = Machine.TestCase
TestScheduler.settings = settings(max_examples=100, stateful_step_count=40)
