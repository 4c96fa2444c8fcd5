"""The policy, with no model."""

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from mlxserve.engine.limits import Limits
from mlxserve.engine.scheduler import FAIR_TURN, Scheduler
from mlxserve.engine.sequence import Sequence, shared_length


def scheduled(*lengths, max_batch=8, cache_bytes=10**9):
    scheduler = Scheduler(Limits(max_batch, token_bytes=1), cache_bytes)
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
        sequence.computed = sequence.prompt_length - 1
    assert scheduler.schedule(now=0).passes == [[[title, chat]], [[other, agent]]]


def test_a_short_prompt_goes_first_but_cannot_starve_a_long_one():
    scheduler, (long, short) = scheduled(5000, 50)
    scheduler.prefill.chunk_size = lambda seconds: 100
    turns = [scheduler.schedule(now=0).chunks[0] for _ in range(FAIR_TURN)]
    assert turns == [(short, 0, 49)] * (FAIR_TURN - 1) + [(long, 0, 100)]


def test_a_chunk_ends_at_a_snapshot_position():
    scheduler, (sequence,) = scheduled(500)
    sequence.computed, sequence.snapshot_positions = 40, {40, 70, 300}
    assert scheduler.schedule(now=0).chunks == [(sequence, 40, 70)]


@given(st.lists(st.integers(0, 1)), st.lists(st.integers(0, 1)))
def test_shared_length(first, second):
    equal = [count for count in range(len(first) + 1) if first[:count] == second[:count]]
    assert shared_length(first, second) == max(equal)


class Machine(RuleBasedStateMachine):
    """It plays the engine, and a front that grants at least what the oldest sequence needs."""

    def __init__(self):
        super().__init__()
        self.scheduler = Scheduler(
            Limits(4, token_bytes=1, state_bytes=5, headroom=2, max_snapshots=3), 0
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

    @rule(budget=st.integers(1, 40))
    def step(self, budget):
        scheduler = self.scheduler
        self.retired += scheduler.retire()
        scheduler.cache_budget = max(self.offered, scheduler.need()[0])
        scheduler.prefill.chunk_size = lambda seconds: budget
        output = scheduler.schedule(now=0)
        for preempted in output.preempted:
            assert all(other.arrived_at <= preempted.arrived_at for other in scheduler.running)
        assert scheduler.held_bytes <= scheduler.cache_budget
        for sequence, start, end in output.chunks:
            assert start == sequence.computed and 0 < end - start <= min(
                budget, sequence.to_prefill
            )
            sequence.advance(end - start)
        for sequence in (row for groups in output.passes for group in groups for row in group):
            assert sequence.computed == len(sequence.tokens) - 1
            sequence.advance(1)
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
            sequence.finished or sequence.generated == sequence.max_tokens for sequence in self.all
        )


TestScheduler = Machine.TestCase
TestScheduler.settings = settings(max_examples=100, stateful_step_count=40)
