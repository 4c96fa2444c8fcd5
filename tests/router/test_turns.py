"""Taking turns, abandoned loads and errors in the tick, over fake workers and a fake clock."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from mlxserve.protocol.errors import ServeError
from mlxserve.router.residency import residency, resident, turns
from mlxserve.router.residency.pressure import Pressure
from mlxserve.router.residency.resident import State
from tests.router.test_machine import MB, FakeWorker, Harness


class FakeClock(Harness):
    def __init__(self, monkeypatch, models_max):
        super().__init__(models_max=models_max)
        self.now = 1000.0
        for module in (turns, resident, residency):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))

    def wait(self, seconds):
        self.now += seconds
        self.residency.tick(Pressure.NONE)
        for worker in self.alive():
            if worker.stopped:
                worker.exit()
        self.settle()

    def end(self, request):
        request.cancel()
        self.settle()

    def holders(self):
        return [holder.entry.id for holder in self.residency.with_weights()]


@pytest.fixture
def slot(monkeypatch):
    with contextlib.closing(FakeClock(monkeypatch, models_max=1)) as harness:
        yield harness


def test_a_busy_model_gives_way_after_its_share_and_then_gets_its_own_turn(slot):
    first, other = slot.begin("a"), slot.begin("b")
    slot.wait(9)
    within_share = slot.begin("a")
    slot.wait(2)
    held = slot.begin("a")
    assert within_share in slot.admitted and held not in slot.admitted
    slot.end(first)
    assert slot.holders() == ["a"], "it finishes what it has"
    slot.end(within_share)
    slot.wait(0)
    assert slot.holders() == ["b"]
    slot.wait(11)
    slot.end(other)
    assert slot.holders() == ["a"] and not held.done()


def test_a_model_takes_requests_again_when_nobody_waits_for_its_room(slot):
    slot.begin("a")
    slot.wait(11)
    other, held = slot.begin("b"), slot.begin("a")
    assert held not in slot.admitted
    slot.end(other)
    assert held in slot.admitted and slot.holders() == ["a"]


def test_a_pinned_model_never_gives_way(slot):
    slot.begin("pinned")
    slot.begin("b")
    slot.wait(50)
    assert slot.begin("pinned") in slot.admitted


def test_two_clients_of_two_models_do_not_swap_them_on_every_request(slot):
    request, _ = slot.begin("a"), slot.begin("b")
    for _ in range(5):
        slot.end(request)
        slot.wait(0.5)
        request = slot.begin("a")
        assert slot.holders() == ["a"]
    slot.end(request)
    slot.wait(1.5)
    assert slot.holders() == ["b"]


def test_one_client_that_changes_models_waits_for_nothing(slot):
    slot.end(slot.begin("a"))
    slot.begin("b")
    assert slot.holders() == ["b"]


@pytest.fixture
def shared(monkeypatch):
    """There are slots for all, so that only memory decides."""
    with contextlib.closing(FakeClock(monkeypatch, models_max=0)) as harness:
        yield harness


@pytest.mark.parametrize(
    ("busy", "first", "later"), [("c", "large-whisper", "b"), ("large-whisper", "c", "whisper")]
)
def test_room_goes_to_the_model_that_asked_first_whatever_its_task(shared, busy, first, later):
    request = shared.begin(busy)
    shared.need(shared.residency.residents[0], 600, 600)
    shared.begin(first)
    shared.begin(later)
    assert shared.holders() == [busy]
    shared.wait(11)
    shared.end(request)
    shared.wait(0)
    assert shared.holders() == [first]


def test_a_later_model_does_not_take_what_the_first_of_two_has_given_up(shared):
    small, large = shared.begin("b"), shared.begin("whisper")
    shared.begin("large-whisper")
    shared.begin("a")
    shared.wait(11)
    shared.end(small)
    shared.wait(0)
    assert shared.holders() == ["b", "whisper"]
    shared.end(large)
    shared.wait(0)
    assert shared.holders() == ["large-whisper"]


def test_a_speech_model_passes_a_chat_model_that_waits_only_for_a_slot(slot):
    slot.end(slot.begin("large-whisper"))
    slot.begin("a")
    slot.begin("b")
    slot.begin("whisper")
    assert slot.holders() == ["a", "whisper"]


def test_a_model_that_fits_in_free_memory_passes_one_of_another_task(shared):
    shared.begin("whisper")
    shared.begin("c")
    shared.begin("small-whisper")
    assert shared.holders() == ["whisper", "small-whisper"]


def test_a_load_gets_its_room_when_a_long_sequence_is_followed_by_a_short_one(shared):
    shared.begin("a")
    (first,) = shared.residency.residents
    shared.need(first, 1200, 1200)
    shared.begin("b")
    shared.wait(11)
    held = shared.begin("a")
    assert shared.holders() == ["a"] and held not in shared.admitted
    shared.need(first, 10, 1200)
    shared.wait(0)
    assert shared.holders() == ["a", "b"] and held in shared.admitted


def test_a_busy_model_gives_way_to_a_sequence_that_only_fits_without_it(shared):
    _, other = shared.begin("a"), shared.begin("b")
    first, second = shared.residency.residents
    shared.need(first, 1200, 1200)
    shared.need(second, 10, 10)
    shared.wait(11)
    assert first.worker.allowance < 1200 * MB and second.worker.allowance >= 10 * MB
    assert shared.begin("b") not in shared.admitted
    shared.end(other)
    assert shared.holders() == ["a"] and first.worker.allowance >= 1200 * MB


def test_requests_get_a_503_while_another_models_older_sequence_holds_the_memory():
    def refusal(wait):
        with pytest.raises(ServeError) as raised:
            harness.loop.run_until_complete(wait)
        return raised.value.message

    with contextlib.closing(Harness(queue_timeout=0)) as harness:
        harness.begin("a")
        harness.begin("b")
        older, newer = harness.residency.residents
        harness.need(older, 900, 900, running=1)
        harness.need(newer, 100, 100)
        assert "held by a" in refusal(harness.residency.wait_for_cache_memory(newer))
        # It outgrows the limit, so that the other model gives way.
        harness.need(older, 1200, 1200, running=1)
        harness.residency.tick(Pressure.NONE)
        assert "held by a" in refusal(harness.residency.wait_for_turn(newer.entry))
        harness.need(older, 0, 0)
        harness.loop.run_until_complete(harness.residency.wait_for_cache_memory(newer))


@pytest.mark.parametrize("reason", ["pinned", "both are oversized", "it is running"])
def test_a_sequence_goes_past_the_limit_where_waiting_would_not_help(shared, reason):
    shared.begin("a")
    shared.begin("pinned" if reason == "pinned" else "b")
    first, second = shared.residency.residents
    if reason == "both are oversized":
        shared.need(second, 1500, 1500)
    shared.need(first, 1500, 1500, running=int(reason == "it is running"))
    assert first.worker.allowance == 1500 * MB


def test_a_load_that_nobody_waits_for_is_ended(slot, monkeypatch):
    async def slow_load(self, command, expected):
        if expected is resident.wire.Loaded:
            await asyncio.Event().wait()
        return await ask(self, command, expected)

    ask = FakeWorker.ask
    monkeypatch.setattr(FakeWorker, "ask", slow_load)
    slot.end(slot.begin("a"))
    slot.wait(1)
    assert slot.residency.residents[0].state is State.LOADING, "its client may try again"
    request = slot.begin("b")
    assert slot.holders() == ["b"]
    slot.end(request)
    slot.wait(3)
    assert slot.holders() == []


def test_the_tick_outlives_an_error_and_logs_it_once(slot, monkeypatch, caplog):
    def broken(pressure):
        rounds.append(pressure)
        raise KeyError

    async def three_rounds():
        while len(rounds) < 3:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    rounds = []
    monkeypatch.setattr(residency, "TICK_SECONDS", 0)
    monkeypatch.setattr(slot.residency, "tick", broken)
    slot.begin("a")
    slot.loop.run_until_complete(asyncio.wait_for(three_rounds(), 60))
    assert caplog.text.count("Traceback") == 1 and "in broken" in caplog.text
    assert not slot.loops.stopped
    (tick,) = (task for task in asyncio.all_tasks(slot.loop) if "watching" in task.get_name())
    slot.end(tick)
    assert slot.loops.stopped == ["watching the workers"]
