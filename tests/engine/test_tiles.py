"""Attention in several calls, against one call with an array for its mask."""

import mlx.core as mx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlxserve.engine.kv_cache.layout import Mask
from mlxserve.engine.kv_cache.tiles import tiled_attention
from mlxserve.engine.prefill_budget import PrefillBudget
from tests.support import metal
from tests.support.engine import Rig, tokens
from tests.support.reference import TOLERANCE


def random_arrays(rows, heads, kv_heads, num_queries, num_keys, width):
    mx.random.seed(0)
    queries = mx.random.normal((rows, heads, num_queries, width))
    keys, values = (mx.random.normal((rows, kv_heads, num_keys, width)) for _ in range(2))
    mx.eval(queries, keys, values)
    return queries, keys, values


@settings(max_examples=150)
@given(
    rows=st.integers(1, 2),
    num_queries=st.integers(1, 70),
    num_cached=st.integers(0, 40),
    window=st.none() | st.integers(1, 50),
    as_array=st.booleans(),
    has_sinks=st.booleans(),
    max_score_bytes=st.sampled_from([1, 20_000, 500_000, 2**30]),
    chip=st.sampled_from([None, metal.M4]),
)
def test_any_tiling_gives_what_one_call_does(
    rows, num_queries, num_cached, window, as_array, has_sinks, max_score_bytes, chip
):
    num_keys = num_cached + num_queries
    arrays = random_arrays(rows, 16, 2, num_queries, num_keys, 256 if chip else 8)
    sinks = mx.random.normal((16,)) if has_sinks else None
    ages = mx.arange(num_cached, num_keys)[:, None] - mx.arange(num_keys)
    seen = (ages >= 0) & (ages < (window or num_keys))
    expected = mx.fast.scaled_dot_product_attention(*arrays, scale=0.1, mask=seen, sinks=sinks)
    mask = Mask(seen) if as_array else Mask(window=window)
    with metal.rules_of(chip):
        output = tiled_attention(*arrays, 0.1, mask, sinks, max_score_bytes)
    assert mx.allclose(output, expected, atol=1e-4)


@pytest.mark.parametrize("max_score_bytes", [2**23, 2**25])
def test_the_tiles_scores_stay_within_their_bytes(max_score_bytes):
    """In one call, the scores alone would take 150 MB."""
    queries, keys, values = random_arrays(1, 24, 4, 512, 3000, 8)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(tiled_attention(queries, keys, values, 0.1, Mask(), None, max_score_bytes))
    # The output exists as tiles, by head, and whole.
    assert mx.get_peak_memory() - before <= max_score_bytes + 3 * queries.nbytes


@pytest.mark.parametrize("family", ["gemma3", "gpt-oss"])
def test_a_window_reaches_mlx_as_its_size_and_not_as_a_mask(models, family, monkeypatch):
    monkeypatch.setattr(PrefillBudget, "chunk_size", lambda self, seconds: 64)
    rig = Rig(models / family)
    with metal.attention_calls() as calls:
        sequence = rig.run(tokens(150))
    assert {call.mask for call in calls} == {"causal", "window"}
    assert rig.error(sequence) < TOLERANCE
