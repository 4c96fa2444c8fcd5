"""Trained drafters in the engine. A wrongly wired one gives right answers, so logits must match."""

import mlx.core as mx
import pytest

from mlxserve.engine import limits
from mlxserve.engine.kv_cache.disk.convert import span_layout
from mlxserve.engine.kv_cache.disk.store import DiskStore
from mlxserve.engine.kv_cache.layout import Layout
from mlxserve.settings.declared import Settings
from mlxserve.system.disk_cache import DiskCacheFolder
from tests.support import checkpoints, drafters
from tests.support.engine import Rig, count_passes, reply, tokens
from tests.support.reference import TOLERANCE

KINDS = ["mtp", "assistant", "dflash", "eagle3"]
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


def record_rounds(rig, answers=None):
    """A list that gains each row's tokens, drafts and draft logits in every round.

    With `answers`, the target is given drafts of which each row accepts another number.
    """
    drafter, rounds, logits = rig.runner.drafter, [], []
    draw, propose = drafter._draw, drafter.propose

    def recording_draw(own, draws):
        logits.append(own)
        return draw(own, draws)

    def recording_propose(rows, count):
        logits.clear()
        drafts = propose(rows, count).tolist()
        for row, sequence in enumerate(rows):
            own = [
                (values[row], ids if ids is None or ids.ndim == 1 else ids[row])
                for values, ids in logits
            ]
            rounds.append((list(sequence.tokens), drafts[row], own))
            if answers:
                right = min((row + len(rounds)) % 3, count)
                known = answers[sequence.prompt_length][sequence.generated :]
                drafts[row] = known[:right] + drafts[row][right:]
        return mx.array(drafts, mx.uint32)

    drafter._draw, drafter.propose = recording_draw, recording_propose
    return rounds


def largest_error(name, target, rounds):
    errors = []
    for known, drafts, logits in rounds:
        expected = drafters.library_logits(name, target, known, drafts)
        for (values, ids), theirs in zip(logits, expected, strict=True):
            theirs = theirs if len(theirs) == len(values) else theirs[ids]
            errors.append(mx.abs(values - theirs).max().item())
    return max(errors)


@pytest.mark.parametrize("name", drafters.DRAFTERS)
def test_logits_are_the_librarys_in_a_batch_of_unequal_acceptance(pair, name, monkeypatch):
    # So that the longest row is a group of its own.
    monkeypatch.setattr(limits, "GROUP_SLACK", 0)
    # Moved rows keep all of their window here. Its oldest key matters only when it is this short.
    monkeypatch.setattr(Layout, "needed", lambda layout, row: layout.held[row])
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
    assert again.cached == 149 and max(map(max, passes)) == 3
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
        assert sequence.cached >= 149 + 140 * (turn - 1) if turn else not sequence.cached
        assert rig.error(sequence) < TOLERANCE


@pytest.mark.parametrize("name", KINDS)
def test_with_a_quantized_cache_and_preemption(pair, name):
    target, files = pair(name)
    expected = list(map(reply, crowd(Rig(target, kv_bits=8))))
    rig = Rig(target, widths=WIDTHS, draft=files, kv_bits=8)
    rounds = record_rounds(rig)
    sequences = [rig.add(tokens(5 + 19 * row, row), 16, **own) for row, own in enumerate(CROWD)]
    rig.step_until(sequences[-1], 5)
    rig.engine.set_cache_budget(rig.engine.scheduler.held_bytes - 1)
    while not rig.engine.scheduler.waiting:
        rig.step()
    rig.engine.set_cache_budget(2**30)
    rig.drain()
    assert list(map(reply, sequences)) == expected
    assert largest_error(name, target, rounds[-3:]) < 0.2


@pytest.mark.parametrize(
    ("file", "prefix"),
    [
        ("model.safetensors", "mtp."),
        ("model.safetensors", "language_model.mtp."),
        ("mtp.safetensors", "mtp."),
    ],
)
def test_a_head_inside_its_checkpoint(pair, tmp_path, file, prefix):
    plain, _ = pair("mtp")
    target = checkpoints.copy(plain, tmp_path / "model")
    files = drafters.embed_head(
        target, drafters.module_for(drafters.DRAFTERS["mtp"][1]), file, prefix
    )
    rig = Rig(plain, widths=[3], draft=files)
    rounds = record_rounds(rig)
    rig.run(tokens(9), 6)
    assert largest_error("mtp", plain, rounds) < 1e-3


@pytest.mark.parametrize("name", KINDS)
def test_a_drafted_round_is_one_pass_and_waits_for_the_device_once(pair, name, monkeypatch):
    target, files = pair(name)
    rig = Rig(target, widths=[4], draft=files)
    sequences = [rig.add(tokens(5 + 19 * row, row), 30, **own) for row, own in enumerate(CROWD)]
    rig.step_until(sequences[-1], 4)
    events, passes = [], count_passes(rig.runner.model, monkeypatch)

    def note(owner, method, event):
        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *own: events.append(event) or original(*own))

    note(mx, "async_eval", "launch")
    note(mx, "eval", "read")
    note(mx.array, "tolist", "read")
    note(mx.array, "item", "read")
    rig.step()
    # The drafts and then the pass are launched before anything is read.
    assert passes == [[4, 4, 4]] and events[:3] == ["launch", "launch", "read"]
