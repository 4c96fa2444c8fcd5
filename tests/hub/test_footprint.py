"""The estimate of a model's cache and context, against the caches that mlx-lm really makes."""

import copy
import functools
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import pytest
from mlx_lm.models import cache as library

from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.footprint import (
    CACHE_GROWTH,
    LONE_OVERHEAD,
    PROCESS_BYTES,
    CacheShape,
    cache_shape,
    capacity_for,
    fitting_context,
)
from mlxserve.settings.declared import Settings
from tests.support.checkpoints import COMMON, FAMILIES, UNBATCHED, architecture
from tests.support.shapes import MACS, SHAPES, default_limit, lazy_model

GB = 2**30

DEEP = COMMON | {"num_hidden_layers": 12}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 32, "mamba_n_groups": 2}
MAMBA |= {"mamba_d_conv": 4, "mamba_conv_bias": True, "mamba_proj_bias": False}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8}
SMALL = FAMILIES | UNBATCHED
# Small configs that leave their layer pattern to mlx-lm, or whose cache no real shape has.
SMALL |= {
    "gemma2": DEEP
    | {
        "model_type": "gemma2",
        "sliding_window": 16,
        "layer_types": ["sliding_attention", "full_attention"] * 6,
    },
    "gemma3-defaults": {
        "model_type": "gemma3",
        "text_config": {"model_type": "gemma3_text", "hidden_size": 64, "num_hidden_layers": 12},
    },
    "gemma4-defaults": DEEP
    | {"model_type": "gemma4_text", "num_kv_shared_layers": 2, "num_global_key_value_heads": 1},
    "cohere2": DEEP | {"model_type": "cohere2"},
    "olmo3": DEEP | {"model_type": "olmo3", "sliding_window": 16},
    "mistral": DEEP | {"model_type": "llama", "sliding_window": 16},
    "deepseek-v2": DEEP
    | LATENT
    | {
        "model_type": "deepseek_v2",
        "v_head_dim": 32,
        "rope_scaling": {"type": "yarn", "factor": 1},
    },
    "minicpm3": DEEP
    | LATENT
    | {
        "model_type": "minicpm3",
        "dim_model_base": 64,
        "scale_depth": 1,
        "scale_emb": 1,
        "rope_scaling": {},
    },
    "youtu": DEEP | LATENT | {"model_type": "youtu_llm", "v_head_dim": 32},
    "lfm2": DEEP
    | {
        "model_type": "lfm2",
        "full_attn_idxs": [2, 5],
        "conv_L_cache": 3,
        "conv_bias": False,
        "norm_eps": 1e-5,
        "block_dim": 64,
        "block_ff_dim": 64,
        "block_multiple_of": 16,
        "block_ffn_dim_multiplier": 1,
        "block_auto_adjust_ff_dim": False,
    },
    "falcon-h1": DEEP | MAMBA | {"model_type": "falcon_h1", "mamba_d_ssm": 128},
    "granite-hybrid": DEEP
    | MAMBA
    | {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "mamba", "attention"] * 4,
        "attention_bias": False,
        "attention_multiplier": 1,
        "embedding_multiplier": 1,
        "residual_multiplier": 1,
        "logits_scaling": 1,
    },
}
# AFM 7's last layers reuse keys and values, which the estimate does not know.
del SMALL["afm7"]


class Sizes(NamedTuple):
    """The bytes of one sequence's cache, and its window in tokens."""

    token_bytes: float
    window: int = 0
    window_token_bytes: int = 0
    recurrent_bytes: int = 0

    def charge(self, tokens):
        """What the scheduler charges a sequence that runs alone."""
        windows = self.window_token_bytes * capacity_for(self.window, self.window)
        growing = (tokens + CACHE_GROWTH) * self.token_bytes * LONE_OVERHEAD
        return self.recurrent_bytes + windows + growing

    def longest_within(self, budget):
        """The longest sequence whose charge is within the budget, or 0."""
        most = int(budget / self.token_bytes / LONE_OVERHEAD)
        return next((tokens for tokens in range(most, 0, -1) if self.charge(tokens) <= budget), 0)


def estimated(config):
    shape = cache_shape(config)
    window_token_bytes = 2 * shape.window_token_elements
    return Sizes(shape.token_bytes(2), shape.window, window_token_bytes, shape.recurrent_bytes(2))


def measured(model):
    """What the library's caches hold after a prompt, which is never evaluated."""
    layers = library.make_prompt_cache(model)
    model(mx.array([[1, 2, 3]]), cache=layers)
    token_bytes = window = window_token_bytes = recurrent_bytes = 0
    for cache in (part for layer in layers for part in getattr(layer, "caches", [layer])):
        if isinstance(cache, library.ArraysCache):
            recurrent_bytes += sum(array.nbytes for array in cache.cache)
            continue
        slot_bytes = (cache.keys.nbytes + cache.values.nbytes) // cache.keys.shape[2]
        if isinstance(cache, library.KVCache):
            token_bytes += slot_bytes
        else:
            window = getattr(cache, "max_size", None) or cache.chunk_size
            window_token_bytes += slot_bytes
    return Sizes(token_bytes, window, window_token_bytes, recurrent_bytes)


@functools.cache
def real_sizes(name):
    return measured(lazy_model(name))


def listed_context(name, memory, **settings):
    """The context that the catalog gives a model, were it trained for any length."""
    shape = SHAPES[name]
    checkpoint = Checkpoint(
        Path(),
        context_length=2**40,
        stored_bytes=shape.weight_bytes,
        cache_shape=cache_shape(shape.config),
    )
    entry = Entry(name, checkpoint)
    return entry.usable_context(Settings(**settings), memory)


@pytest.mark.parametrize("name", SHAPES)
def test_the_estimate_is_what_the_caches_of_a_real_shape_hold(name):
    assert estimated(SHAPES[name].config) == real_sizes(name)


@pytest.mark.parametrize("name", SMALL)
def test_the_estimate_is_what_the_caches_of_other_families_hold(name):
    model = architecture(copy.deepcopy(SMALL[name]))
    model.set_dtype(mx.bfloat16)
    assert estimated(SMALL[name]) == measured(model)


@pytest.mark.parametrize("gigabytes", MACS)
@pytest.mark.parametrize("name", SHAPES)
def test_the_context_is_what_fits_on_a_mac(name, gigabytes):
    memory = default_limit(gigabytes)
    fits = real_sizes(name).longest_within(memory - SHAPES[name].weight_bytes - PROCESS_BYTES)
    context = listed_context(name, memory)
    if fits < 256:
        assert context == 256
    else:
        assert 0.95 * fits <= context <= fits


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama-3.1-8b", Sizes(131_072)),
        ("glm-4.7-flash", Sizes(54_144)),
        ("gemma-4-31b", Sizes(81_920, window=1024, window_token_bytes=819_200)),
        ("gemma-4-e4b", Sizes(16_384, window=512, window_token_bytes=40_960)),
        ("gpt-oss-20b", Sizes(24_576, window=128, window_token_bytes=24_576)),
        ("qwen3.6-27b", Sizes(65_536, recurrent_bytes=153_944_064)),
        ("nemotron-3-nano", Sizes(6144, recurrent_bytes=49_082_368)),
    ],
)
def test_known_sizes(name, expected):
    assert estimated(SHAPES[name].config) == expected


def test_kv_bits_shrink_only_full_attention():
    name, memory = "gemma-4-31b", 24 * GB
    # 4 bits, and two bfloat16 numbers for each 32 elements.
    quantized = real_sizes(name)._replace(token_bytes=81_920 * 5 / 16)
    fits = quantized.longest_within(memory - SHAPES[name].weight_bytes - PROCESS_BYTES)
    assert listed_context(name, memory, kv_bits=4) == fits


@pytest.mark.parametrize("tokens", [256, 3000, 4097, 5000, 100_000])
def test_the_context_is_the_inverse_of_the_charge(tokens):
    budget = int(Sizes(1000, recurrent_bytes=70_000).charge(tokens)) + 1
    assert fitting_context(PROCESS_BYTES + 500 + budget, 500, 1000, 70_000) == tokens


def test_a_cache_that_does_not_grow_sets_no_limit():
    config = {"model_type": "mamba2", "num_hidden_layers": 2, "num_heads": 4, "head_dim": 16}
    shape = cache_shape(config | {"state_size": 8, "n_groups": 1, "conv_kernel": 4})
    assert fitting_context(GB, 0, shape.token_bytes(2), shape.fixed_bytes(2)) is None


def test_a_list_of_layers_needs_no_count():
    config = dict(SHAPES["nemotron-3-nano"].config)
    del config["num_hidden_layers"]
    assert estimated(config) == real_sizes("nemotron-3-nano")


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"model_type": ["gemma4"], "layer_types": [{}, None], "num_hidden_layers": "2"},
        {"text_config": 3, "num_hidden_layers": 2, "num_kv_shared_layers": 5, "head_dim": -1},
    ],
)
def test_a_config_that_makes_no_sense_has_no_cache(config):
    assert cache_shape(config) == CacheShape()
