"""The policy, with no model."""

from hypothesis import given
from hypothesis import strategies as st

from mlxserve.worker.engine.scheduler import FAIR_TURN, Limits, Scheduler
from mlxserve.worker.engine.sequence import Sequence, shared_length


def scheduled(*lengths, max_batch=8, cache_bytes=10**9):
    scheduler = Scheduler(Limits(max_batch, cache_bytes, token_bytes=1))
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


def test_a_sequence_that_is_alone_always_runs():
    assert len(scheduled(5000, cache_bytes=1)[0].running) == 1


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
