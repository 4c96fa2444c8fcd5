"""How often a conversation's KV cache exists, by MLX's own count of the bytes it has allocated."""

import gc

import mlx.core as mx
import numpy as np
import pytest

from mlxserve.engine import limits
from mlxserve.engine.kv_cache.disk.store import DiskStore
from mlxserve.engine.prefill_budget import PrefillBudget
from mlxserve.engine.sequence import Sequence
from mlxserve.engine.traits import BASE_SCORE_BYTES
from mlxserve.hub.checkpoint.footprint import (
    CACHE_GROWTH,
    PROCESS_BYTES,
    cache_shape,
    fitting_context,
)
from mlxserve.models import arrays
from mlxserve.settings.declared import Settings
from mlxserve.system.disk_cache import DiskCacheFolder
from tests.support import checkpoints
from tests.support.engine import Rig, tokens
from tests.support.reference import TOLERANCE

# Nearly all of its memory is KV cache, at 32 KB a token.
ALL_CACHE = checkpoints.COMMON | {
    "model_type": "llama",
    "num_hidden_layers": 16,
    "hidden_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 256,
}
LENGTH = 4200


@pytest.fixture(scope="module")
def all_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory") / "all-cache"
    checkpoints.save(folder, ALL_CACHE, checkpoints.random_weights(ALL_CACHE))
    return folder


def allocated():
    gc.collect()
    mx.synchronize()
    mx.reset_peak_memory()
    return mx.get_active_memory()


def addresses(rig):
    mx.synchronize()
    (batch,) = rig.batches()
    return [np.asarray(array).ctypes.data for array in batch.model_cache.locate(0)[0].arrays]


def test_a_chat_holds_its_kv_cache_once(all_cache, monkeypatch):
    """While it decodes, and through turns that take its buffers back, outgrow them and fork."""
    monkeypatch.setattr(PrefillBudget, "chunk_size", lambda self, seconds: 128)
    rig = Rig(all_cache)
    base, ratios = allocated(), {}
    chat = rig.add(tokens(LENGTH), 8)
    rig.step_until(chat, 1)
    turns = {
        "decoding": lambda: None,
        "the next turn": lambda: chat.tokens[:-3] + tokens(60, 1),
        "a turn that outgrows the buffers": lambda: chat.tokens + tokens(500, 2),
        "a turn that rewrites much": lambda: chat.tokens[:-700] + tokens(20, 3),
    }
    longest = 0
    for name, prompt in turns.items():
        allocated()
        chat = rig.add(prompt(), 8) if prompt() else chat
        rig.drain()
        longest = max(longest, len(chat.tokens))
        ratios[name] = (mx.get_peak_memory() - base) / (longest * rig.traits.token_bytes)
    assert max(ratios.values()) <= 1.25, ratios


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5"])
def test_the_next_turn_takes_the_same_buffers_back(models, family, tmp_path):
    folder = DiskCacheFolder(Settings(cache_dir=str(tmp_path), disk_cache_size=2**26))
    rig = Rig(models / family, disk=DiskStore(folder, "model"))
    first = rig.add(tokens(1300), 9, boundaries=[1290])
    rig.step_until(first, 2)
    before = addresses(rig)
    rig.drain()
    title = rig.run([*first.tokens[:30], *tokens(20, 1)])
    second = rig.add([*first.tokens[:1290], *tokens(40, 2)], 9)
    rig.step_until(second, 2)
    assert second.num_cached == 1290 and addresses(rig) == before
    rig.drain()
    # The end that the second turn rewrote is still there.
    retry = rig.run(first.tokens[:1300])
    assert retry.num_cached == 1299 and rig.error(title, second, retry) < TOLERANCE


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5"])
def test_two_running_sequences_fork_and_are_then_stored_once(models, family):
    rig = Rig(models / family)
    rig.run(tokens(1200))
    forks = [rig.add([*tokens(1200), *tokens(30, n)], 12, seed=n) for n in (1, 2, 3)]
    rig.drain()
    assert all(fork.num_cached >= 1199 for fork in forks) and rig.error(*forks) < TOLERANCE
    snapshots = 20 * rig.traits.snapshot_bytes
    assert rig.engine.prefixes.bytes < 1.5 * 1300 * (rig.traits.token_bytes + 40) + snapshots


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5"])
@pytest.mark.parametrize("share", [0.46, 1], ids=["40% of the memory", "the whole context"])
def test_a_chat_that_fills_the_memory_is_cached_on_its_next_turn(models, family, share):
    """With no disk cache."""
    context, unlimited = 5000, Rig(models / family)
    longest = Sequence(tokens=[0] * context, max_tokens=1)
    budget = unlimited.engine.scheduler.limits.bytes_for([longest], CACHE_GROWTH)
    shape = cache_shape(checkpoints.FAMILIES[family])
    fitting = fitting_context(PROCESS_BYTES + budget, 0, shape.token_bytes(4), shape.fixed_bytes(4))
    assert fitting == pytest.approx(context, rel=0.005)
    rig = Rig(models / family, cache_budget=budget, prefix_bytes=budget)
    length = int(context * share) - 40
    first = rig.run(tokens(length), boundaries=[length - 5])
    second = rig.run([*first.tokens[: length - 5], *tokens(20, 1)])
    assert second.num_cached >= 0.99 * second.prompt_length
    assert rig.engine.prefixes.bytes <= budget


def test_attention_s_scores_stay_within_the_budget(models, monkeypatch):
    monkeypatch.setattr(PrefillBudget, "chunk_size", lambda self, seconds: 2048)
    budget = 8 * 2**20
    rig = Rig(models / "llama", cache_budget=budget)
    base = allocated()
    rig.run(tokens(5000))
    assert mx.get_peak_memory() - base < budget + BASE_SCORE_BYTES


def test_a_row_that_leaves_its_group_for_buffers_of_its_own_moves_no_other(models, monkeypatch):
    monkeypatch.setattr(limits, "LONE_TOKENS", 50)
    monkeypatch.setattr(arrays, "LONG_TOKENS", 50)
    rig = Rig(models / "llama")
    sequences = [rig.add(tokens(60 + row, row), 20) for row in range(8)]
    rig.step_until(sequences[-1], 2)
    before = addresses(rig)
    sequences[-1].finished = True
    rig.step(3)
    (batch,) = rig.batches()
    assert list(map(len, batch.groups)) == [3, 1, 1, 1, 1] and addresses(rig) == before
    rig.drain()
    assert rig.error(*sequences) < TOLERANCE


def test_long_rows_that_overtake_each_other_keep_their_groups(monkeypatch):
    """As the choices of one prompt do, when they accept different numbers of draft tokens."""
    monkeypatch.setattr(limits, "LONE_TOKENS", 50)
    bounds = limits.Limits(max_batch=8)
    sequences = [Sequence(tokens=tokens(60), max_tokens=99) for _ in range(6)]
    before = list(map(set, bounds.groups(sequences)))
    for row, sequence in enumerate(sequences):
        sequence.tokens += tokens(6 - row)
    assert list(map(set, bounds.groups(sequences))) == before
