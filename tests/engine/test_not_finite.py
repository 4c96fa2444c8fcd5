"""One token's embedding is infinite. Only a request that holds that token may suffer."""

import mlx.core as mx
import pytest

from mlxserve.engine.kv_cache.disk.store import DiskStore
from mlxserve.engine.prefill_budget import PrefillBudget
from mlxserve.engine.probe import Probe
from mlxserve.settings.declared import Settings
from mlxserve.system.disk_cache import DiskCacheFolder
from tests.support import checkpoints
from tests.support.engine import Rig, reply, tokens
from tests.support.reference import TOLERANCE

pytestmark = pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5"])

BAD = 0
AVOID = {"logit_bias": {BAD: -100}}


@pytest.fixture
def damaged(models, family, tmp_path):
    folder = checkpoints.copy(models / family, tmp_path / "damaged")
    weights = mx.load(str(models / family / "model.safetensors"))
    name = next(name for name in weights if name.endswith("embed_tokens.weight"))
    weights[name][BAD] = float("inf")
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return folder


def sound(count, seed=0):
    return [token or 1 for token in tokens(count, seed)]


def with_disk(folder):
    settings = Settings(cache_dir=str(folder.parent / "cache"), disk_cache_size=2**26)
    return Rig(folder, disk=DiskStore(DiskCacheFolder(settings), "model"))


def failures(rig):
    failed = []
    while rig.engine.busy:
        output = rig.engine.step()
        failed += [sequence for sequence, _ in output.failed]
        for sampled in output.sampled:
            rig.sampled[sampled.sequence].append(sampled)
    return failed


@pytest.mark.parametrize("leaves", [True, False], ids=["its client leaves", "it fails"])
def test_a_chunk_that_holds_it_is_neither_shared_nor_saved(damaged, leaves, monkeypatch):
    monkeypatch.setattr(PrefillBudget, "chunk_size", lambda self, seconds: 160)
    start, rig = sound(200), with_disk(damaged)
    holder = rig.add([*start, BAD, *sound(400, 1)], boundaries=[128, 190])
    while leaves and holder.num_computed <= 200:
        rig.step()
    holder.finished = leaves
    assert failures(rig) == ([] if leaves else [holder])
    later = rig.run([*start, 5, 6], **AVOID)
    rig.engine.close()
    restarted = with_disk(damaged)
    again = restarted.run([*start, 5, 6], **AVOID)
    assert (later.num_cached, again.num_cached) == (128, 201)
    assert max(rig.error(later), restarted.error(again)) < TOLERANCE


def test_a_last_token_that_is_fed_after_the_reply_has_ended_is_not_shared(damaged):
    rig = Rig(damaged)
    ended = rig.add(sound(30), 50, logit_bias={BAD: 100})
    rig.step_until(ended, 1)
    rig.step()
    # As when it is an end token, or completes a stop string.
    ended.finished = True
    rig.drain()
    assert ended.num_computed == 31 and rig.engine.prefixes.match(ended.tokens)[1] == 30


@pytest.mark.parametrize("packs", [True, False], ids=["packed", "padded"])
def test_a_neighbours_longer_draft_brings_a_row_no_foreign_token(damaged, packs, monkeypatch):
    if not packs:
        monkeypatch.setattr(Probe, "_try_packing", lambda self: 1 / 0)
    rig = Rig(damaged, widths=[4])
    rig.speculator.ngram.continuation = lambda row, count: [7] * count if row.seed else []
    rows = [rig.add(sound(20, seed), 12, seed=seed, **AVOID) for seed in range(2)]
    rig.drain()
    assert rows[1].drafted and all(row.may_draft for row in rows)
    assert rig.error(*rows) < TOLERANCE


def test_a_draft_of_it_fails_nobody(damaged):
    expected = reply(Rig(damaged).run(sound(20), 12, frequency_penalty=1, **AVOID))
    rig = Rig(damaged, widths=[4])
    rig.speculator.ngram.continuation = lambda row, count: [7 if row.seed else BAD] * count
    drafting = rig.add(sound(20), 12, frequency_penalty=1, **AVOID)
    neighbour = rig.add(sound(25, 1), 12, seed=1, **AVOID)
    rig.drain()
    assert reply(drafting) == expected and not drafting.may_draft and neighbour.may_draft
    assert rig.error(drafting, neighbour) < TOLERANCE


@pytest.mark.parametrize("widths", [(), (4,)], ids=["plain", "drafts"])
def test_the_request_that_generates_it_loses_only_its_own(damaged, widths):
    rig = Rig(damaged, widths=widths)
    rig.speculator.ngram.continuation = lambda row, count: [7] * count
    earlier = rig.run(sound(60, 1), **AVOID)
    neighbour = rig.add(sound(25, 2), 12, **AVOID)
    holder = rig.add(sound(40), 12, logit_bias={BAD: 100})
    assert failures(rig) == [holder]
    repeats = [rig.run(row.tokens[: row.prompt_length], **AVOID) for row in (earlier, holder)]
    assert [row.num_cached for row in repeats] == [59, 39]
    assert neighbour.num_generated == 12 and rig.error(neighbour, *repeats) < TOLERANCE
