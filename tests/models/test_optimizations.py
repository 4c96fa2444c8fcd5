"""Each optimization against the unchanged model, and its bytes and kernels at real shapes."""

import contextlib
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.generate import generate_step
from mlx_vlm.models import switch_layers

from mlxserve.engine import prefill_budget
from mlxserve.engine.kv_cache.layout import Mask
from mlxserve.engine.kv_cache.tiles import tiled_attention
from mlxserve.engine.runner import ModelRunner
from mlxserve.models import seams
from mlxserve.models.arrays import agree, bytes_in, primitives
from mlxserve.models.kernels import forget_answers
from mlxserve.models.optimizations import optimizer as registry
from mlxserve.models.optimizations.early_launch import EarlyLaunch
from mlxserve.models.optimizations.forced_attention import ForcedAttention, random_inputs
from mlxserve.models.optimizations.gate_up import FusedExperts, FusedMLP
from mlxserve.models.optimizations.gated_delta import GatedDeltaKernel
from mlxserve.models.optimizations.optimization import ON, PassPolicy
from mlxserve.models.optimizations.optimizer import Optimizer
from mlxserve.models.text import TextModel
from tests.support import checkpoints, shapes
from tests.support.engine import Rig, count_passes, tokens
from tests.support.graphs import kernels, operations
from tests.support.planted import SkippedMLP

EXPERTS = {
    "model_type": "qwen3_5_moe",
    "text_config": checkpoints.FUSED
    | checkpoints.RECURRENT
    | {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    },
}
CONFIGS = checkpoints.FAMILIES | {"experts": EXPERTS}


def adapter_over(module):
    model = TextModel.__new__(TextModel)
    model.language_model, model.can_batch = module, True
    return model


def tiny(config, mode="affine"):
    """A quantized model of its own, since joining its weights is for good."""
    mx.random.seed(0)
    module = checkpoints.architecture(config)
    if mode:
        nn.quantize(module, 32, 4, mode=mode)
    module.eval()
    mx.eval(module.parameters())
    return adapter_over(module)


def logits(model, widths=(40, 4, 1)):
    cache, module = model.make_cache(), model.language_model
    outputs = [module(mx.array([tokens(width)]), cache=cache) for width in widths]
    mx.eval(outputs)
    return mx.concatenate(outputs, axis=1)


@contextlib.contextmanager
def optimized(model, choices):
    optimizer = Optimizer(model)
    optimizer.use(choices)
    try:
        yield optimizer
    finally:
        optimizer.use(None)


@pytest.mark.parametrize(
    ("family", "mode", "fused"),
    [
        ("llama", "affine", {"fused_mlp"}),
        ("gpt-oss", "mxfp4", {"fused_experts"}),
        ("experts", "affine", {"fused_mlp", "fused_experts"}),
    ],
)
def test_together_they_give_the_unchanged_models_logits(family, mode, fused):
    model = tiny(CONFIGS[family], mode)
    expected = logits(model)
    with optimized(model, {"dense_product": 4, "compiled_blocks": ON}) as optimizer:
        assert set(optimizer.in_use) == fused | {"dense_product", "compiled_blocks"}
        assert agree(expected, logits(model))
        with optimizer.suspended():
            assert mx.array_equal(expected, logits(model))


def test_joining_leaves_one_copy_of_the_weights():
    model = tiny(EXPERTS)
    mx.synchronize()
    before = mx.get_active_memory()
    joined = [
        (layer.mlp.switch_mlp.gate_proj, layer.mlp.switch_mlp.up_proj)
        for layer in model.language_model.layers
    ]
    with optimized(model, {}):
        mx.synchronize()
        assert mx.get_active_memory() - before < bytes_in(joined) / 10


@pytest.mark.parametrize(
    ("name", "num_pairs"),
    [
        ("qwen3.6-27b", 64),
        ("qwen3.6-35b-a3b", 2 * 40),
        ("gemma-4-26b-a4b", 2 * 30),
        ("gpt-oss-20b", 24),
    ],
)
def test_the_defaults_read_the_same_bytes_with_fewer_kernels_at_real_shapes(name, num_pairs):
    model = adapter_over(shapes.lazy_model.__wrapped__(name))
    unchanged = [cost_of_a_pass(model, width) for width in (1, 512)]
    with contextlib.ExitStack() as stack:
        # Weights of this size stay lazy.
        with mock.patch.object(mx, "eval"):
            for kind in (FusedMLP, FusedExperts):
                stack.enter_context(kind(model, PassPolicy()).applied(ON))
        fused = [cost_of_a_pass(model, width) for width in (1, 512)]
    for (bytes_before, kernels_before), (bytes_after, kernels_after) in zip(
        unchanged, fused, strict=True
    ):
        assert bytes_after == bytes_before > 0
        assert kernels_after <= kernels_before - num_pairs


def cost_of_a_pass(model, width):
    """The bytes of quantized weights that a pass's products are given, and its kernels."""
    module, sizes = model.language_model, []

    def counting(product):
        def counted(x, w, *arguments, **options):
            sizes.append(w.nbytes)
            return product(x, w, *arguments, **options)

        return counted

    products = {name: counting(getattr(mx, name)) for name in ("quantized_matmul", "gather_qmm")}
    # On a CPU the recurrence is a loop over the tokens, and no part of what is compared.
    recurrence = mock.patch(
        "mlx_lm.models.gated_delta.gated_delta_ops", lambda *given: given[2:6:3]
    )
    with mock.patch.multiple(mx, **products), recurrence:
        output = module(mx.zeros((1, width), mx.int32), cache=model.make_cache())
    weights = module.parameters()
    return sum(sizes), kernels(primitives(output, weights) - primitives(weights))


def test_the_engines_step_for_a_mixture_of_experts_has_fewer_kernels_than_mlx_lms():
    model = tiny(EXPERTS)
    theirs = operations(generate_step(mx.array(tokens(40)), model.language_model).__next__)
    rig = Rig(None, model=model)
    rig.runner.optimizer.use({})
    rig.add(tokens(40), 20, temperature=0).logprobs = None
    ours = operations(rig.step)
    assert (ours["GatherQMM"], theirs["GatherQMM"]) == (4, 6)
    assert kernels(ours) <= kernels(theirs) - 4


@pytest.mark.parametrize("width", [1, 4, 40])
def test_mlx_vlms_experts_take_one_product_at_every_width(width):
    layer = nn.Module()
    layer.experts = switch_layers.SwitchGLU(64, 64, 8)
    nn.quantize(layer, 32, 4)
    trunk = nn.Module()
    trunk.layers = [layer]
    trunk.eval()
    inputs = mx.random.normal((2, width, 64)), mx.random.randint(0, 8, (2, width, 2))
    expected = layer.experts(*inputs)
    mx.eval(expected)
    with optimized(adapter_over(trunk), {}):
        output = layer.experts(*inputs)
    assert primitives(output)["GatherQMM"] == 2
    assert agree(expected, output)


def test_a_dense_product_starts_at_its_threshold_and_unpacks_a_matrix_at_a_time():
    config = checkpoints.COMMON | {"model_type": "llama", "num_hidden_layers": 12}
    model = tiny(config | {"intermediate_size": 1024, "vocab_size": 4096})
    module = model.language_model
    with optimized(model, {"dense_product": 4}):
        assert "Matmul" not in primitives(module.layers[0].mlp(mx.ones((3, 1, 64))))
        output = module(mx.array([tokens(4)]))
        # The output head is too large to unpack.
        assert primitives(output)["QuantizedMatmul"] == 1
        mx.synchronize()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        mx.eval(output)
    unpacked = 12 * 3 * 1024 * 64 * 4
    # A GPU holds a command buffer's temporaries, and these are so small that all are in one.
    if mx.default_device() == mx.cpu:
        assert mx.get_peak_memory() - before < unpacked / 3


def test_compiling_fuses_an_expert_blocks_elementwise_work_but_not_in_a_prefill():
    model = tiny(EXPERTS)
    block = model.language_model.layers[0].mlp

    def counts():
        return [kernels(primitives(block(mx.array([[[1.0] * 64] * width])))) for width in (1, 17)]

    with optimized(model, {}):
        step, chunk = counts()
    with optimized(model, {"compiled_blocks": ON}):
        compiled_step, compiled_chunk = counts()
    assert compiled_step < step
    assert compiled_chunk == chunk


def test_mlxs_gated_delta_rule_is_called_from_its_threshold_and_agrees():
    """A CPU has no such kernel, but MLX then builds the same function from other operations."""
    model = tiny(CONFIGS["qwen3.5"], mode=None)
    expected = logits(model)
    optimization = GatedDeltaKernel(model, PassPolicy())
    unchanged = optimization.sample(4)
    update = mock.Mock(wraps=mx.fast.gated_delta_update)
    with optimization.applied(4), mock.patch.object(mx.fast, "gated_delta_update", update):
        assert agree(expected, logits(model))
        assert [call.args[0].shape[1] for call in update.call_args_list] == [40, 4]
        assert all(map(agree, unchanged, optimization.sample(4)))
    assert GatedDeltaKernel(tiny(CONFIGS["llama"]), PassPolicy()).why_not()


def test_forced_attention_takes_a_chunk_whole_where_the_engine_would_tile_it(monkeypatch, request):
    forget_answers()
    request.addfinalizer(forget_answers)
    calls, attention = [], seams.attention

    def as_on_metal(queries, keys, values, force_fused=False, **options):
        calls.append((queries.shape[2], force_fused))
        return attention(queries, keys, values, **options)

    def graph_of(_):
        return ["ScaledDotProductAttention"] if calls[-1][1] else []

    monkeypatch.setattr(seams, "attention", as_on_metal)
    monkeypatch.setattr("mlxserve.models.kernels.primitives", graph_of)
    optimization = ForcedAttention(tiny(CONFIGS["llama"] | {"head_dim": 256}), PassPolicy())
    (shape,) = optimization.shapes

    def calls_for_a_chunk():
        for _ in range(2):
            # The first time, the engine also asks what is fused.
            calls.clear()
            tiled_attention(*random_inputs(shape, 2048, 20_000), 1, Mask(), None, 2**29)
        return list(calls)

    with optimization.applied(ON):
        assert calls_for_a_chunk() == [(2048, True)]
        assert len(optimization.sample(ON)) == 1
    tiles = calls_for_a_chunk()
    assert len(tiles) > 1
    assert not any(is_forced for _, is_forced in tiles)


def test_the_engine_takes_its_chunks_and_its_launches_from_the_choices(monkeypatch):
    model = tiny(CONFIGS["llama"] | {"num_hidden_layers": 6}, mode=None)
    monkeypatch.setattr(EarlyLaunch, "why_not", lambda _: None)
    monkeypatch.setattr(prefill_budget, "ALONE_SECONDS", 1e6)
    launches = mock.Mock(wraps=seams.launched_early)
    monkeypatch.setattr(seams, "launched_early", launches)
    runner = ModelRunner(model, choices={"chunk_size": 512, "early_launch": 1})
    runner.launches_early = True
    monkeypatch.setattr("tests.support.engine.ModelRunner", lambda *_: runner)
    rig, passes = Rig(None, model=model), count_passes(model, monkeypatch)
    rig.run(tokens(20))
    rig.run(tokens(1400, seed=1))
    assert max(map(sum, passes)) == 512
    assert len(launches.call_args.args[0]) == 5


def test_a_wrong_optimization_is_not_used_even_if_a_tuning_asks_for_it(monkeypatch, caplog):
    monkeypatch.setattr(registry, "OPTIMIZATIONS", [FusedMLP, SkippedMLP])
    model = tiny(CONFIGS["llama"])
    expected = logits(model)
    with optimized(model, {SkippedMLP.name: ON, "of_a_later_release": 7}) as optimizer:
        assert list(optimizer.in_use) == ["fused_mlp"]
        assert agree(expected, logits(model))
    assert "skipped_mlp is not used: its results differ from the unchanged" in caplog.text
