"""The eviction policy."""

from dataclasses import dataclass

from mlxserve.router.residency.room import make_room, must_give_way


@dataclass
class Holder:
    last_used: float
    reserved_bytes: int
    idle: bool = True
    takes_slot: bool = True
    may_give_way: bool = True


BUSY, OLD, NEW = Holder(0, 4, idle=False), Holder(1, 2), Holder(2, 3)


def test_only_as_many_as_needed_go_and_the_oldest_first():
    holders = [NEW, BUSY, OLD]
    assert make_room(holders, 1, memory=10, models_max=None) == []
    assert make_room(holders, 3, memory=10, models_max=None) == [OLD]
    assert make_room(holders, 6, memory=10, models_max=0) == [OLD, NEW]
    assert make_room(holders, 1, memory=10, models_max=3) == [OLD]


def test_nothing_goes_if_a_busy_model_would_have_to():
    assert make_room([NEW, BUSY, OLD], 7, memory=10, models_max=None) is None


def test_a_speech_model_takes_memory_but_no_slot():
    speech = Holder(0, 2, takes_slot=False)
    assert make_room([speech], 1, memory=10, models_max=1) == []
    assert make_room([speech, NEW], 1, memory=10, models_max=1) == [NEW]
    assert make_room([speech, NEW], 6, memory=10, models_max=None) == [speech]


def test_any_busy_model_that_is_enough_gives_way_or_else_the_largest_few():
    small, middling, large = (Holder(0, size, idle=False) for size in (1, 3, 4))
    pinned = Holder(0, 2, idle=False, may_give_way=False)
    holders = [small, middling, large, pinned]
    assert must_give_way(holders, 3, memory=10, models_max=None) == [middling, large]
    assert must_give_way(holders, 0, memory=10, models_max=4) == [small, middling, large]
    assert must_give_way(holders, 6, memory=10, models_max=None) == [large, middling]
    assert must_give_way(holders, 9, memory=10, models_max=None) == []


def test_a_model_past_the_limit_runs_alone():
    assert make_room([NEW, OLD], 99, memory=10, models_max=None) == [OLD, NEW]
