"""The policy, with no model."""

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from mlxserve.worker.generate.scheduler import FAIR_TURN, Limits, Scheduler
from mlxserve.worker.generate.sequence import Sequence, shared_length


def scheduled(*lengths, max_batch=8, cache_bytes=10**9):
    scheduler = Scheduler(Limits(max_batch, token_bytes=1), cache_bytes)
    sequences = [Sequence(tokens=[row] * n, max_tokens=9) for row, n in enumerate(lengths)]
    for sequence in sequences:
        scheduler.add(sequence)
    while scheduler.admit():
        pass
    return scheduler, sequences


def test_sequences_past_the_batch_size_wait_their_turn():
    scheduler, (first, second, third, fourth) = scheduled(5, 5, 5, 5, max_batch=2)
    assert scheduler.running == [first, second]
    first.finished = True
    assert scheduler.retire() == [first]
    assert (scheduler.admit(), scheduler.admit(), scheduler.waiting) == (third, None, [fourth])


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
    assert scheduler.decode_groups() == [[title, chat], [other, agent]]


def test_a_short_prompt_goes_first_but_cannot_starve_a_long_one():
    scheduler, (long, short) = scheduled(5000, 50)
    turns = [scheduler.next_chunk(100) for _ in range(FAIR_TURN)]
    assert turns == [(short, 49)] * (FAIR_TURN - 1) + [(long, 100)]


def test_a_chunk_ends_at_a_mark():
    scheduler, (sequence,) = scheduled(500)
    sequence.computed, sequence.marks = 40, {40, 70, 300}
    assert scheduler.next_chunk(100) == (sequence, 30)


@given(st.lists(st.integers(0, 1)), st.lists(st.integers(0, 1)))
def test_shared_length(first, second):
    equal = [count for count in range(len(first) + 1) if first[:count] == second[:count]]
    assert shared_length(first, second) == max(equal)


class Machine(RuleBasedStateMachine):
    """It plays the engine, and a front that grants at least what the oldest sequence needs."""

    def __init__(self):
        super().__init__()
        self.scheduler = Scheduler(Limits(4, token_bytes=1, state_bytes=5, headroom=2), 0)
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
        scheduler.allowance = max(self.offered, scheduler.need()[0])
        while paused := scheduler.pause():
            assert all(each.arrived_at <= paused.arrived_at for each in scheduler.running)
            paused.computed = 0
        while scheduler.admit():
            pass
        assert scheduler.held_bytes <= scheduler.allowance
        if chunk := scheduler.next_chunk(budget):
            assert 0 < chunk[1] <= min(budget, chunk[0].to_prefill)
            chunk[0].advance(chunk[1])
        for sequence in (each for group in scheduler.decode_groups() for each in group):
            assert sequence.computed == len(sequence.tokens) - 1
            sequence.advance(1)
            sequence.tokens.append(9)

    @invariant()
    def each_is_in_one_place(self):
        places = self.scheduler.waiting + self.scheduler.running + self.retired
        assert sorted(map(id, places)) == sorted(map(id, self.all))
        assert len(self.scheduler.running) <= 4

    def teardown(self):
        for _ in range(200 * len(self.all)):
            if len(self.retired) < len(self.all):
                self.step(40)
        assert len(self.retired) == len(self.all)
        assert all(each.finished or each.generated == each.max_tokens for each in self.all)


TestScheduler = Machine.TestCase
TestScheduler.settings = settings(max_examples=100, stateful_step_count=40)
