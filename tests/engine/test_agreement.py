"""The engine against mlx-lm's own loop, for every kind of layer."""

import statistics

import mlx.core as mx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlxserve.engine import forward
from mlxserve.engine.kv_cache.buffers import KVBuffers
from mlxserve.engine.kv_cache.cache import KVCache
from mlxserve.hub.checkpoint.footprint import CACHE_GROWTH
from tests.support import checkpoints, faults, reference
from tests.support.checkpoints import FAMILIES, UNBATCHED
from tests.support.engine import Rig, reply, tokens
from tests.support.reference import TOLERANCE

every_family = pytest.mark.parametrize("family", [*FAMILIES, *UNBATCHED])


def changing_batch(rig):
    """Rows of unequal length join, end and are cancelled while others are in mid-reply."""
    first = rig.add(tokens(40, 1), 24)
    short = rig.add(tokens(1, 2), 6)
    rig.step_until(first, 3)
    cancelled = rig.add(tokens(23, 3), 100)
    rig.step_until(cancelled, 4)
    late = rig.add(tokens(150, 4), 20)
    rig.step(4)
    cancelled.finished = True
    rig.drain()
    return first, short, cancelled, late


def after_hits(rig):
    """Repeat, extend and edit a prompt that is several windows long."""
    prompt = tokens(100)
    first = rig.run(prompt, 20)
    repeated = rig.run(prompt, seed=1)
    extended = rig.run([*first.tokens, *tokens(30, 1)])
    edited = rig.run([*prompt[:70], *tokens(30, 2)])
    return first, repeated, extended, edited


@every_family
@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 300])
def test_alone(models, family, length):
    rig = Rig(models / family)
    assert rig.error(rig.run(tokens(length), 20)) < TOLERANCE


@every_family
def test_in_a_changing_batch(models, family):
    rig = Rig(models / family)
    assert rig.error(*changing_batch(rig)) < TOLERANCE


@every_family
def test_after_a_cache_hit(models, family):
    rig = Rig(models / family)
    first, repeated, extended, edited = sequences = after_hits(rig)
    assert (first.num_cached, repeated.num_cached, extended.num_cached) == (0, 99, 119)
    assert edited.num_cached == (67 if rig.traits.needs_snapshots else 70)
    assert rig.error(*sequences) < TOLERANCE


def test_with_weights_left_quantized(models):
    rig = Rig(models / "llama-4bit", float32=False)
    assert rig.error(*changing_batch(rig), *after_hits(rig)) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "bits"),
    # A CPU has no kernel for experts in half precision, unless they are quantized.
    [(family, bits) for family in ("llama", "qwen3.5", "gemma3") for bits in (16, 4)]
    + [("gpt-oss", 4)],
)
def test_in_bfloat16_and_4_bits(family, bits, tmp_path, monkeypatch):
    """The engine is about as near to float32 as mlx-lm's own loop is, with the same weights."""

    def errors():
        """The engine's and the library's mean error, over all replies."""
        rig = Rig(folder, float32=False, widths=[1, 3, 1, 6])
        rig.speculator.ngram.continuation = lambda row, count: [7] * (row.prompt_length % count)
        sequences = [*changing_batch(rig), *after_hits(rig)]
        assert rig.traits.dtype == "bfloat16" and rig.engine.num_mixed_passes
        assert any(row.drafted for row in sequences)
        ours, theirs = [], []
        for row in sequences:
            prompt = row.tokens[: row.prompt_length]
            exact = reference.logprobs(folder, prompt, reply(row))
            rounded = reference.logprobs(folder, prompt, reply(row), float32=False)
            for at, step in enumerate(rig.scored(row)):
                ours += [abs(exact[at, token] - logprob) for token, logprob in step]
                theirs += [abs(exact[at, token] - rounded[at, token]) for token, _ in step]
        return statistics.mean(ours), statistics.mean(theirs)

    config, folder = FAMILIES[family], tmp_path / "half"
    if bits == 4:
        config = config | {"quantization": {"bits": 4, "group_size": 32}}
    weights = checkpoints.random_weights(config)
    for name, array in weights.items():
        if array.dtype == mx.float32:
            weights[name] = array.astype(mx.bfloat16)
    checkpoints.save(folder, config, weights)
    ours, theirs = errors()
    assert ours < 1.5 * theirs
    faults.damaged_in_memory(monkeypatch.setattr)
    assert errors()[0] > 1.5 * theirs


@pytest.mark.parametrize("family", FAMILIES)
def test_rows_really_share_a_step(models, family):
    rig = Rig(models / family)
    sequences = [rig.add(tokens(5 + 9 * row, row), 50) for row in range(4)]
    rig.step_until(sequences[-1], 2)
    assert {sampled.sequence for sampled in rig.engine.step().sampled} == set(sequences)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_buffers_that_grow_and_windows_that_wrap_in_mid_reply(models, family):
    rig = Rig(models / family)
    sequences = [rig.add(tokens(length, length), CACHE_GROWTH + 30) for length in (3, 240)]
    rig.drain()
    assert rig.error(*sequences) < TOLERANCE


def test_very_unequal_rows_in_separate_groups(models):
    rig = Rig(models / "llama")
    sequences = [rig.add(tokens(length, length), 8) for length in (1500, 4, 1400, 9)]
    rig.drain()
    assert rig.error(*sequences) < TOLERANCE


arrivals = st.lists(
    st.fixed_dictionaries(
        {
            "shared": st.integers(0, 60),
            "own": st.integers(1, 40),
            "max_tokens": st.integers(1, 12),
            "wait": st.integers(0, 6),
            "cancel": st.none() | st.integers(0, 5),
        }
    ),
    min_size=2,
    max_size=6,
)


@pytest.mark.parametrize("family", ["llama", "qwen3.5", "gpt-oss"])
@settings(max_examples=20)
@given(arrivals=arrivals, prefix_bytes=st.sampled_from([0, 40_000, 2**28]))
def test_any_order_of_arrivals_and_cancellations(models, family, arrivals, prefix_bytes):
    rig = Rig(models / family, max_batch=3, prefix_bytes=prefix_bytes)
    sequences = [rig.add(tokens(60), 3)]
    for number, arrival in enumerate(arrivals):
        prompt = tokens(arrival["shared"]) + tokens(arrival["own"], number + 1)
        sequences.append(rig.add(prompt, arrival["max_tokens"], seed=number))
        rig.step(arrival["wait"])
        if arrival["cancel"] is not None and 0 < arrival["cancel"] < len(sequences):
            sequences[arrival["cancel"]].finished = True
    rig.drain()
    assert all(
        sequence.finished or sequence.num_generated == sequence.max_tokens for sequence in sequences
    )
    assert rig.error(*(sequence for sequence in sequences if sequence.num_generated)) < TOLERANCE
    assert rig.engine.prefixes.bytes <= prefix_bytes


class TestTheComparisonCanFail:
    @pytest.mark.parametrize("family", FAMILIES)
    def test_a_position_off_by_one(self, models, family, monkeypatch):
        attention_pass = forward.attention_pass

        def shifted(feeds, offset, handles):
            return attention_pass(feeds, offset + isinstance(offset, mx.array), handles)

        monkeypatch.setattr(forward, "attention_pass", shifted)
        rig = Rig(models / family)
        assert rig.error(*changing_batch(rig)) > 10 * TOLERANCE

    @pytest.mark.parametrize("family", FAMILIES)
    def test_one_wrong_entry_in_a_restored_cache(self, models, family, monkeypatch):
        install = KVBuffers.install

        def damaged(self, arrays, length):
            arrays = [array * 1 for array in arrays]
            for array in arrays:
                array[:, :, length - 1] = array[:, :, 0]
            install(self, arrays, length)

        monkeypatch.setattr(KVBuffers, "install", damaged)
        rig = Rig(models / family)
        first, *hits = after_hits(rig)
        assert rig.error(first) < TOLERANCE
        assert rig.error(*hits) > 10 * TOLERANCE

    def test_recurrent_state_that_is_not_restored(self, models, monkeypatch):
        restore = KVCache.restore

        def forgetful(self, *arguments):
            rest = restore(self, *arguments)
            self.recurrent.restore([None] * len(self.recurrent.state()))
            return rest

        monkeypatch.setattr(KVCache, "restore", forgetful)
        rig = Rig(models / "qwen3.5")
        assert rig.error(*after_hits(rig)) > 10 * TOLERANCE
