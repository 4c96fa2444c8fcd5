"""Trained drafters in the engine. A wrongly wired one gives right answers, so logits must match."""

import mlx.core as mx
import pytest

from mlxserve.engine import limits
from mlxserve.engine.kv_cache.disk.convert import span_layout
from mlxserve.engine.kv_cache.disk.store import DiskStore
from mlxserve.engine.kv_cache.layout import Layout
from mlxserve.settings.declared import Settings
from mlxserve.system.disk_cache import DiskCacheFolder
from tests.support import drafters
from tests.support.drafting import largest_error, record_rounds, verify_whole_drafts
from tests.support.engine import Rig, count_passes, reply, tokens
from tests.support.reference import TOLERANCE

KINDS = ["mtp", "mtp-glm", "mtp-nemotron", "assistant", "dflash", "dflash2", "dspark", "eagle3"]
CROWD = [{"temperature": 0}, {"seed": 1, "top_p": 0.8}, {"seed": 2, "frequency_penalty": 1.5}]
WIDTHS = [3, 1, 4]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("drafters")
    return lambda name: drafters.build(root, name)


def crowd(rig, count=16):
    sequences = []
    for row, options in enumerate(CROWD):
        sequences.append(rig.add(tokens(5 + 19 * row, row), count, **options))
        rig.step(2)
    rig.drain()
    return sequences


@pytest.mark.parametrize("name", drafters.DRAFTERS)
def test_logits_are_the_librarys_in_a_batch_of_unequal_acceptance(pair, name, monkeypatch):
    # So that the longest row is a group of its own.
    monkeypatch.setattr(limits, "GROUP_SLACK", 0)
    # Moved rows keep all of their window here. Its oldest key matters only when it is this short.
    monkeypatch.setattr(Layout, "num_visible", lambda layout, row: layout.lengths[row])
    target, files = pair(name)
    answers = {row.prompt_length: reply(row) for row in crowd(Rig(target))}
    rig = Rig(target, widths=WIDTHS, draft=files)
    rounds = record_rounds(rig, answers)
    sequences = crowd(rig)
    assert list(map(reply, sequences)) == list(answers.values())
    assert len({row.accepted for row in sequences}) > 1
    assert largest_error(name, target, rounds[::2]) < 1e-3


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_a_cached_prefix_serves_the_drafter_too(pair, name, tier, tmp_path, monkeypatch):
    (target, files), prompt = pair(name), tokens(150)
    rig = start(target, tmp_path, files)
    first = rig.run(prompt, 8)
    if tier == "disk":
        rig.engine.close()
        rig = start(target, tmp_path, files)
    rounds, passes = record_rounds(rig), count_passes(rig.runner.model, monkeypatch)
    again = rig.run(prompt, 8)
    rig.engine.close()
    assert again.num_cached == 149 and max(map(max, passes)) == 3
    assert reply(again) == reply(first) and largest_error(name, target, rounds) < 1e-3


def start(target, folder, files):
    folder = DiskCacheFolder(Settings(cache_dir=str(folder), disk_cache_size=2**26))
    rig = Rig(target, widths=[3], draft=files, disk=(store := DiskStore(folder, "model")))
    store.layout = span_layout(*rig.runner.span_layout())
    return rig


def test_a_disk_entry_opens_with_any_drafter_or_none(pair, tmp_path):
    (target, dflash), (_, eagle), prompt = pair("dflash"), pair("eagle3"), tokens(150)
    for turn, files in enumerate([None, dflash, eagle, None]):
        rig = start(target, tmp_path, files)
        sequence = rig.run(prompt + tokens(140 * turn, 1), 6)
        rig.engine.close()
        assert sequence.num_cached >= 149 + 140 * (turn - 1) if turn else not sequence.num_cached
        assert rig.error(sequence) < TOLERANCE


@pytest.mark.parametrize("name", KINDS)
def test_with_a_quantized_cache_and_preemption(pair, name):
    target, files = pair(name)
    expected = list(map(reply, crowd(Rig(target, kv_bits=8))))
    rig = Rig(target, widths=WIDTHS, draft=files, kv_bits=8)
    rounds = record_rounds(rig)
    sequences = [rig.add(tokens(5 + 19 * row, row), 16, **own) for row, own in enumerate(CROWD)]
    rig.step_until(sequences[-1], 5)
    rig.engine.set_cache_budget(rig.engine.scheduler.sequence_bytes - 1)
    while not rig.engine.scheduler.waiting:
        rig.step()
    rig.engine.set_cache_budget(2**30)
    rig.drain()
    assert list(map(reply, sequences)) == expected
    assert largest_error(name, target, rounds[-3:]) < 0.2


@pytest.mark.parametrize("name", KINDS)
def test_a_drafted_round_is_one_pass_and_waits_for_its_drafts_once(pair, name, monkeypatch):
    target, files = pair(name)
    rig = Rig(target, widths=[4], draft=files)
    verify_whole_drafts(rig)
    sequences = [rig.add(tokens(5 + 19 * row, row), 30, **own) for row, own in enumerate(CROWD)]
    rig.step_until(sequences[-1], 4)
    events, passes = [], count_passes(rig.runner.model, monkeypatch)

    def note(owner, method, event):
        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *own: events.append(event) or original(*own))

    note(mx, "async_eval", "launch")
    note(mx, "eval", "wait")
    note(mx.array, "tolist", "read")
    note(mx.array, "item", "read")
    rig.step()
    # All draft tokens and their confidences are computed together, before the pass is launched.
    assert passes == [[4, 4, 4]] and events[:4] == ["wait", "read", "read", "launch"]
