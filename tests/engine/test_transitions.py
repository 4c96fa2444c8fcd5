"""The stages that the engine reports, and the record that adds up their times."""

import itertools
import random
from types import SimpleNamespace

import pytest

from mlxserve.protocol.events import PromptProgress, StageChanged
from mlxserve.protocol.stages import Stage
from mlxserve.router import record as record_module
from mlxserve.router.record import RequestRecord
from mlxserve.worker.tasks.generate.progress import ProgressTracker
from tests.support import adapters
from tests.support.engine import Rig, tokens


def events_of(rig, tracker, until):
    events = []
    while not until():
        for transition in rig.engine.step().transitions:
            events += tracker.take(transition)
    return events


def stages(events):
    return [event.stage for event in events if isinstance(event, StageChanged)]


def test_prefill_reports_each_chunk_and_decoding_reports_nothing(models):
    # On a real clock, a slow pass would shorten the next chunk.
    rig = Rig(models / "llama", clock=itertools.count(step=1e-3).__next__)
    rig.engine.scheduler.prefill.max_tokens = 128
    sequence = rig.add(tokens(300), max_tokens=30)
    tracker = ProgressTracker([sequence], 1)
    events = events_of(rig, tracker, lambda: sequence.num_generated)
    assert stages(events) == [Stage.PREFILL, Stage.DECODING]
    processed = [event.processed for event in events if isinstance(event, PromptProgress)]
    assert processed == [0, 128, 256, 300]
    while rig.engine.busy:
        assert rig.engine.step().transitions == []


def test_an_adapter_is_loaded_for_its_first_request_only(models, tmp_path):
    adapters.write_mlx_lm(models / "llama", tmp_path)
    rig, adapter = Rig(models / "llama", prefix_bytes=0), adapters.handle(tmp_path)
    for loading in [Stage.LOADING, Stage.WAITING], []:
        tracker = ProgressTracker([rig.add(tokens(20), adapter=adapter)], 1)
        events = events_of(rig, tracker, lambda: not rig.engine.busy)
        assert stages(events) == [*loading, Stage.PREFILL, Stage.DECODING]
        assert isinstance(events[len(loading) + 1], PromptProgress)


def test_a_preempted_request_waits_and_its_recompute_is_no_progress(models):
    rig = Rig(models / "llama", prefix_bytes=0)
    sequence = rig.add(tokens(20), max_tokens=30)
    tracker = ProgressTracker([sequence], 1)
    events_of(rig, tracker, lambda: sequence.num_generated > 3)
    rig.engine.set_cache_budget(0)
    assert stages(events_of(rig, tracker, lambda: rig.engine.preemptions)) == [Stage.WAITING]
    rig.engine.set_cache_budget(2**30)
    events = events_of(rig, tracker, lambda: not rig.engine.busy)
    assert stages(events) == [Stage.PREFILL, Stage.DECODING] and len(events) == 2


@pytest.mark.parametrize("seed", range(5))
def test_the_stages_add_up_to_the_whole(monkeypatch, seed):
    """The clock is simulated. A worker's times come late, and some from before the last change."""
    rng, clock = random.Random(seed), SimpleNamespace(now=100)
    monkeypatch.setattr(record_module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    record = RequestRecord()
    for _ in range(50):
        clock.now += rng.randrange(5)
        if rng.random() < 0.1:
            record.restart()
            assert not {Stage.PREFILL, Stage.DECODING} & set(record.seconds())
        else:
            record.enter(rng.choice(list(Stage)), rng.choice([None, clock.now - rng.randrange(5)]))
        assert sum(record.seconds().values()) == clock.now - 100
        assert min(record.seconds().values()) >= 0
    record.end(clock.now + 1)
    clock.now += 7
    assert sum(record.seconds().values()) == clock.now - 6 - 100
