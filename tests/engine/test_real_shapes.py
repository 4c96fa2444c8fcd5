"""The engine at the shapes of popular models, on Macs of 16, 36 and 128 GB.

Each model has its real layers and heads, and so its real caches and attention. Only what neither
depends on is narrowed. Passes are built as lazy graphs, and never evaluated.
"""

import copy
import functools
from dataclasses import replace

import mlx.core as mx
import pytest

from mlxserve.engine.kv_cache.layout import Mask
from mlxserve.engine.kv_cache.tiles import tiled_attention
from mlxserve.engine.limits import Limits
from mlxserve.engine.model_io import PassInput
from mlxserve.engine.runner import ModelRunner
from mlxserve.engine.scheduler import Scheduler
from mlxserve.engine.sequence import Sequence
from mlxserve.engine.spec_decode.costs import WIDTHS
from mlxserve.engine.traits import BASE_SCORE_BYTES
from mlxserve.hub.checkpoint.footprint import (
    PROCESS_BYTES,
    cache_shape,
    capacity_for,
    fitting_context,
)
from mlxserve.hub.checkpoint.model_config import text_config, trained_context
from mlxserve.models.arrays import bytes_in
from mlxserve.models.text import TextModel
from tests.support import checkpoints, metal
from tests.support.shapes import MACS, SHAPES, default_limit
from tests.support.simulation import DEVICES, Simulation

NARROW = {
    "vocab_size": 64,
    "vocab_size_per_layer_input": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 32,
}
# The only family here whose attention is not ours to cut up.
LATENT = "glm-4.7-flash"
# So quick that time never bounds a chunk.
FAST = DEVICES["a small model on a large chip"]

every_shape = pytest.mark.parametrize("name", SHAPES)


@functools.cache
def runner_for(name):
    config = copy.deepcopy(SHAPES[name].config)
    text = text_config(config)
    text.setdefault("head_dim", text["hidden_size"] // text["num_attention_heads"])
    text.update({key: size for key, size in NARROW.items() if key in text})
    model = TextModel.__new__(TextModel)
    model.language_model, model.can_batch = checkpoints.architecture(config), True
    model.language_model.set_dtype(mx.bfloat16)
    model.language_model.eval()
    with metal.rules_of(metal.M4):
        return ModelRunner(model)


class Mac:
    """One model on one Mac, with the default settings."""

    def __init__(self, name, gigabytes):
        self.runner, shape = runner_for(name), SHAPES[name]
        memory = default_limit(gigabytes)
        self.budget = memory - shape.weight_bytes - PROCESS_BYTES
        self.estimate = cache_shape(shape.config)
        token_bytes, fixed_bytes = self.estimate.token_bytes(2), self.estimate.fixed_bytes(2)
        self.fitting = fitting_context(memory, shape.weight_bytes, token_bytes, fixed_bytes)
        self.context = min(self.fitting, trained_context(shape.config))
        narrowed_by = text_config(shape.config)["hidden_size"] // NARROW["hidden_size"]
        activation_bytes = self.runner.traits.activation_bytes * narrowed_by
        traits = replace(self.runner.traits, activation_bytes=activation_bytes)
        self.limits = Limits.of(traits, 32, memory, 0)

    def prefill(self, length, device=FAST):
        simulation = Simulation(device.seconds, self.limits, self.budget)
        simulation.run_until(simulation.add([1] * length), 1)
        return simulation


MACS_THAT_FIT = [
    (name, gigabytes)
    for name, shape in SHAPES.items()
    for gigabytes in MACS
    if shape.weight_bytes + 2**30 < default_limit(gigabytes)
]
every_mac = pytest.mark.parametrize(("name", "gigabytes"), MACS_THAT_FIT)


def build_pass(runner, context, num_tokens, chip=metal.M4):
    """Build a decode step after this many tokens. Returns its cache and its calls of attention."""
    runner.caches.allocate(0, [])
    (cache,) = runner.caches.batches[0].caches
    # As a prompt's prefill leaves it: in buffers for all of its tokens, with full windows.
    cache.reserve(context + num_tokens)
    cache.advance([context])
    for size in cache.windows:
        cache.locate(0, size)[0].layout.lengths = [min(context, size - 1)]
    inputs = PassInput([0], [num_tokens], [], BASE_SCORE_BYTES)
    with metal.rules_of(chip), metal.attention_calls() as calls:
        runner.execute(inputs, mx.zeros(num_tokens, mx.uint32), {})
    runner.recover(None)
    runner.caches.discard(0)
    return cache, calls


@every_mac
def test_the_estimate_is_what_the_caches_allocate_and_the_context_is_what_fits(name, gigabytes):
    mac = Mac(name, gigabytes)
    estimate = mac.estimate
    for context in (min(20_000, mac.fitting), mac.fitting):
        cache, _ = build_pass(mac.runner, context - 1, 1)
        estimated = capacity_for(context) * estimate.token_bytes(2) + estimate.fixed_bytes(2)
        assert estimated == pytest.approx(bytes_in(cache.arrays()), rel=0.05)
    # While the buffers grow, a sixteenth of them, or else one, exists twice.
    growing = [array.nbytes for array in cache.locate(0)[0].arrays if array is not None]
    count = max(len(growing) // 16, 1)
    moving = max(sum(growing[first : first + count]) for first in range(len(growing)))
    peak = bytes_in(cache.arrays()) + moving
    if mac.context == mac.fitting:
        assert peak <= mac.budget
    assert peak >= 0.95 * mac.budget


@every_mac
def test_a_prompt_that_fills_the_context_is_admitted_and_its_steps_fit(name, gigabytes):
    mac = Mac(name, gigabytes)
    length = min(mac.context - 1, 150_000)
    simulation = mac.prefill(length)
    scheduler = simulation.scheduler
    (prompt,) = scheduler.running
    assert scheduler.sequence_bytes <= mac.budget
    # Apart from the first two, which measure the device, and the last.
    assert min(simulation.chunk_sizes[2:-1]) >= (16 if name == LATENT else 128)
    for output in simulation.outputs:
        num_tokens = output.num_scheduled_tokens[prompt]
        working = output.max_score_bytes - BASE_SCORE_BYTES
        working += max(num_tokens - 512, 0) * mac.limits.activation_bytes
        working += max(num_tokens - 128, 0) * mac.limits.window_token_bytes
        assert working <= scheduler.free_bytes + mac.limits.idle_bytes(prompt) + 2**20


@every_mac
@pytest.mark.parametrize("length", [20_000, 100_000])
def test_chunks_keep_their_size_however_long_the_context(name, gigabytes, length):
    mac = Mac(name, gigabytes)
    length = min(length, mac.context // 2)
    sizes = set(mac.prefill(length).chunk_sizes[2:-1])
    if name == LATENT:
        assert 16 <= min(sizes) < 2048
    elif mac.limits.window_token_bytes * 2048 > mac.budget // 10:
        # Each window's buffer holds the whole chunk, which is up to 1.6 GB for Gemma 4.
        assert min(sizes) >= 512
    else:
        assert sizes == {2048}


def test_30000_tokens_on_24_heads_of_256():
    assert len(Mac("qwen3.6-27b", 36).prefill(30_000).passes) <= 20


def attention_shapes(name):
    return {call.shape for call in build_pass(runner_for(name), 20_000, 1)[1]}


@every_mac
@pytest.mark.parametrize("chip", [metal.M4, metal.M5], ids=["M4", "M5"])
def test_a_chunks_attention_is_fused_or_in_tiles_that_fit(name, gigabytes, chip):
    mac = Mac(name, gigabytes)
    context = min(mac.context - 1, 100_000)
    output = mac.prefill(context).outputs[-3]
    (num_queries,) = output.num_scheduled_tokens.values()
    if name == LATENT:
        assert num_queries * context * mac.limits.score_bytes <= 1.05 * output.max_score_bytes
        return
    for shape in attention_shapes(name):
        queries = mx.zeros((1, shape.heads, num_queries, shape.key_width), shape.dtype)
        keys = mx.zeros((1, shape.kv_heads, context, shape.key_width), shape.dtype)
        with metal.rules_of(chip), metal.attention_calls() as calls:
            tiled_attention(queries, keys, keys, 1, Mask(), None, output.max_score_bytes)
        is_fused = shape.key_width <= 128
        if chip.has_matrix_units and shape.key_width == 256 and num_queries >= 1024:
            is_fused = True
        if is_fused:
            assert len(calls) == 1
            continue
        assert calls[0].num_queries >= 32
        for call in calls:
            scores = call.shape.score_bytes * call.num_queries * call.num_keys
            assert call.mask == "causal" and scores <= output.max_score_bytes


@every_shape
def test_every_draft_width_keeps_the_fused_kernel_of_a_plain_step(name):
    runner = runner_for(name)
    assert runner.traits.draft_widths == WIDTHS
    plain = build_pass(runner, 20_000, 1)[1]
    fused = {call.shape.key_width for call in plain if metal.M4.fuses(*call)}
    assert fused == {call.shape.key_width for call in plain} - {512}
    for width in (2, 6, 8, 11, 32):
        for call in build_pass(runner, 20_000, width)[1]:
            assert metal.M4.fuses(*call) == (call.shape.key_width in fused)
            assert call.mask != "array" or name == LATENT


@pytest.mark.parametrize(
    ("name", "num_layers", "queries"),
    [
        ("qwen3.6-27b", 16, [5, 5, 5, 1]),
        ("qwen3.6-35b-a3b", 10, [4] * 4),
        ("gpt-oss-20b", 24, [16]),
    ],
)
def test_the_calls_for_15_drafts(name, num_layers, queries):
    calls = build_pass(runner_for(name), 20_000, 16)[1]
    assert [call.num_queries for call in calls] == queries * num_layers


@every_shape
def test_which_models_mix_their_steps(name):
    unmixed = runner_for(name).traits.unmixed_because
    assert bool(unmixed) == (name in (LATENT, "gemma-4-e4b"))


def burst_of_chats(mac, free_bytes):
    """One step that prefills eight short chats, each of which wants three snapshots."""
    scheduler = Scheduler(mac.limits, mac.budget)
    scheduler.prefill.record(2048, 0.1)
    chats = [Sequence(tokens=[row] * 60, max_tokens=9, boundaries=[20, 40]) for row in range(8)]
    for chat in chats:
        scheduler.add(chat)
    scheduler.cache_budget = mac.limits.bytes_for(chats, mac.limits.headroom) + free_bytes
    output = scheduler.schedule(0)
    assert output.prefills == chats
    return scheduler, output, [at for chat in chats for at in chat.snapshot_positions]


def test_short_prompts_are_charged_short_snapshots_and_leave_the_prefix_cache_its_room():
    scheduler, output, snapshots = burst_of_chats(Mac("gemma-4-31b", 128), 4 * 2**30)
    assert len(snapshots) == 24
    assert scheduler.free_bytes - output.spare_bytes < 2**30


def test_a_pass_makes_only_the_snapshots_that_fit():
    mac = Mac("qwen3.6-27b", 36)
    scheduler, _, snapshots = burst_of_chats(mac, 2**30)
    assert 0 < len(snapshots) * mac.limits.recurrent_bytes <= scheduler.free_bytes
