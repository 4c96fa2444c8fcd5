"""Rows of different adapters in one pass, each against its library's own loop with that adapter."""

import functools
import gc
import itertools
import os
import shutil

import mlx.core as mx
import pytest

from mlxserve.engine import adapter_loader
from mlxserve.engine.kv_cache.disk.store import DiskStore
from mlxserve.models import seams
from mlxserve.models.checkpoint import inspect
from mlxserve.models.lora import loading
from mlxserve.models.lora.targets import Targets
from mlxserve.models.optimizations.optimization import ON
from mlxserve.models.text import TextModel
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.declared import Settings
from mlxserve.system.disk_cache import DiskCacheFolder
from mlxserve.worker.jobs.verify.reference import Reference
from tests.support import adapters, checkpoints, reference
from tests.support.engine import Rig, count_passes, reply, text_model, tokens
from tests.support.graphs import kernels, operations
from tests.support.reference import TOLERANCE

Q_PROJ, V_PROJ = (f"model.layers.1.self_attn.{name}_proj" for name in "qv")
ENDS = ["model.embed_tokens", "lm_head"]
CONFIGS = {
    # Its core calls linear layers a position at a time, so their adapters cannot share a pass.
    "mamba": {
        "model_type": "mamba",
        "vocab_size": checkpoints.VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 64,
        "state_size": 8,
        "num_hidden_layers": 2,
        "conv_kernel": 4,
        "use_bias": False,
        "use_conv_bias": True,
        "time_step_rank": 4,
    },
    # Its checkpoints have a matrix for each expert, which mlx-lm stacks.
    "mixtral": checkpoints.COMMON
    | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    # Its checkpoints hold their matrices transposed.
    "gpt2": {
        "model_type": "gpt2",
        "vocab_size": checkpoints.VOCABULARY,
        "n_ctx": 128,
        "n_positions": 128,
        "n_embd": 32,
        "n_head": 2,
        "n_layer": 2,
        "layer_norm_epsilon": 1e-5,
    },
    "borrowing": checkpoints.BORROWING,
    "tied": checkpoints.FAMILIES["llama"] | {"tie_word_embeddings": True, "attention_bias": True},
}


def base_of(family, models, tmp_path):
    if family not in CONFIGS:
        return models / family
    checkpoints.save(
        tmp_path / family, CONFIGS[family], checkpoints.random_weights(CONFIGS[family])
    )
    return tmp_path / family


def write_each(base, tmp_path, *kinds):
    """An adapter for each set of options, and last none, each with the model it should match."""
    written = []
    for seed, options in enumerate(kinds):
        model = adapters.write_mlx_lm(base, tmp_path / str(seed), seed, **options)
        written.append((adapters.handle(tmp_path / str(seed)), model))
    return [*written, (None, reference.plain_model(base))]


def peft_and_none(base, folder, layers, **options):
    merged = adapters.write_peft(base, folder, layers, **options)
    return [
        (adapters.handle(folder), reference.plain_model(merged)),
        (None, reference.plain_model(base)),
    ]


def run_together(rig, written):
    """Each prompt joins while the others decode. Their prompts repeat, so that lookup drafts."""
    sequences = []
    for index, (adapter, _) in enumerate(written):
        prompt = tokens(6, index) * (3 + index)
        sequences.append(rig.add(prompt, 12 - 2 * index, adapter=adapter, temperature=0))
        rig.step_until(sequences[-1], 1)
    rig.drain()
    return sequences


def assert_each_matches(rig, written):
    sequences = run_together(rig, written)
    for sequence, (adapter, model) in zip(sequences, written, strict=True):
        assert adapters.error(rig, sequence, model) < TOLERANCE
        if adapter:
            assert adapters.error(rig, sequence, written[-1][1]) > 10 * TOLERANCE


def failures_beside(rig, stream):
    """Run to the end with one sequence streaming, and return the others' errors."""
    failures = []
    while rig.engine.busy:
        output = rig.engine.step()
        failures += [error for _, error in output.failed]
        rig.sampled[stream] += output.sampled
    return failures


@pytest.fixture(scope="module")
def folders(models, tmp_path_factory):
    """Four adapters of llama. MLX would not copy a smaller rank out of a larger array."""
    folder = tmp_path_factory.mktemp("adapters")
    for seed in range(4):
        adapters.write_mlx_lm(models / "llama", folder / str(seed), seed, rank=96)
    return sorted(folder.iterdir())


@pytest.mark.parametrize("family", ["llama-4bit", "qwen3.5", "gpt-oss", "mamba", "borrowing"])
def test_adapters_of_any_rank_and_layers_share_passes_with_the_base(
    family, models, tmp_path, monkeypatch
):
    base = base_of(family, models, tmp_path)
    written = write_each(base, tmp_path, {"rank": 4}, {"rank": 7, "num_layers": 1})
    # A model of its own, since joining its weights is for good.
    model = TextModel(inspect(base, False), False, False)
    # The clock decides the size of chunks, and so which rows meet.
    rig = Rig(base, model=model, widths=(1, 3), clock=itertools.count(step=1e-3).__next__)
    for adapter, _ in written[:-1]:
        rig.runner.adapters.require(adapter)
    passes = count_passes(model, monkeypatch)
    rig.runner.optimizer.use({"dense_product": 16})
    try:
        assert_each_matches(rig, written)
    finally:
        rig.runner.optimizer.use(None)
    assert max(map(len, passes)) == (1 if family == "mamba" else 3)


def test_a_few_routes_read_only_their_own_adapters_experts(tmp_path, monkeypatch):
    # So many experts that the few include routes which the library sorts, as it does from 64 on.
    config = CONFIGS["mixtral"] | {"num_local_experts": 48, "num_experts_per_tok": 4}
    base = tmp_path / "base"
    checkpoints.save(base, config, checkpoints.random_weights(config))
    # The second leaves out a layer that the others change.
    written = write_each(base, tmp_path, {}, {"num_layers": 1}, {})
    rig = Rig(base, clock=itertools.count(step=1e-3).__next__)
    for adapter, _ in written[:-1]:
        rig.runner.adapters.require(adapter)
    assert_each_matches(rig, written)

    shapes, gather_mm = set(), mx.gather_mm

    def recording(x, matrices, **options):
        shapes.add(matrices.shape)
        return gather_mm(x, matrices, **options)

    monkeypatch.setattr(mx, "gather_mm", recording)
    alone = rig.run(tokens(9), adapter=written[2][0])
    assert {min(shape[1:]) for shape in shapes if shape[0] > 48} == {4}
    assert adapters.error(rig, alone, written[2][1]) < TOLERANCE


def test_a_compiled_block_keeps_no_adapter_and_loses_none(models, tmp_path):
    base = models / "llama"
    written = write_each(base, tmp_path, {})
    rig = Rig(base, model=TextModel(inspect(base, False), True, False))
    rig.runner.optimizer.use({"compiled_blocks": ON})
    try:
        for adapter, model in written * 2:
            assert adapters.error(rig, rig.run(tokens(40), 3, adapter=adapter), model) < TOLERANCE
    finally:
        rig.runner.optimizer.use(None)


def test_nor_does_a_method_that_the_library_compiles(models, tmp_path):
    base = models / "llama"
    written = write_each(base, tmp_path, {})
    model = TextModel(inspect(base, False), True, False)
    mlp = model.language_model.layers[0].mlp
    # As Ricursive's MLP does.
    mlp._forward = functools.partial(type(mlp).__call__, mlp)
    mlp._compiled_forward = mx.compile(mlp._forward)
    seams.hook(mlp, lambda module, call, arguments, options: module._compiled_forward(*arguments))
    rig = Rig(base, model=model)
    for adapter, adapted in written * 2:
        assert adapters.error(rig, rig.run(tokens(9), 3, adapter=adapter), adapted) < TOLERANCE


@pytest.mark.parametrize("family", ["llama-4bit", "tied"])
def test_dora_and_the_embedding_and_the_head(family, models, tmp_path):
    base = base_of(family, models, tmp_path)
    keys = ["self_attn.v_proj", "mlp.gate_proj"]
    # mlx-lm's DoRA cannot take a quantized embedding.
    dora_keys = keys + ENDS if family == "tied" else keys
    written = write_each(base, tmp_path, {"kind": "dora", "keys": dora_keys}, {"keys": keys + ENDS})
    assert_each_matches(Rig(base, float32=False), written)


def test_a_draft_model_drafts_for_rows_with_adapters(models, tmp_path):
    base = models / "llama"
    rig = Rig(base, widths=(3,), draft=text_model(base))
    assert_each_matches(rig, write_each(base, tmp_path, {}))
    assert 0 < rig.runner.drafter.accepted < rig.runner.drafter.drafted


@pytest.mark.parametrize(
    ("layers", "options"),
    [
        (ENDS, {}),
        ([Q_PROJ, V_PROJ], {"use_rslora": True, "lora_bias": True}),
        ([Q_PROJ, V_PROJ], {"use_dora": True}),
        (
            [Q_PROJ, V_PROJ],
            {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.1\..*v_proj": 24}}
            | {"ranks": {Q_PROJ: 2}, "alphas": {V_PROJ: 24}},
        ),
    ],
)
def test_pefts_adapters_answer_as_the_merged_weights_do(layers, options, models, tmp_path):
    base = models / "llama" if layers is ENDS else base_of("tied", models, tmp_path)
    assert_each_matches(Rig(base), peft_and_none(base, tmp_path / "peft", layers, **options))


def test_pefts_experts_are_stacked_as_the_models_are(models, tmp_path):
    base = base_of("mixtral", models, tmp_path)
    weights = mx.load(str(base / "model.safetensors"))
    mx.eval(weights)
    for name in [name for name in weights if ".switch_mlp." in name]:
        block, projection = name.removesuffix(".weight").split(".switch_mlp.")
        short = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}[projection]
        for number, matrix in enumerate(weights.pop(name)):
            weights[f"{block}.experts.{number}.{short}.weight"] = matrix
    mx.save_safetensors(str(base / "model.safetensors"), weights)
    experts = "model.layers.0.block_sparse_moe.experts"
    layers = [f"{experts}.{number}.w{matrix}" for number in (0, 1, 3) for matrix in (1, 2)]
    assert_each_matches(Rig(base), peft_and_none(base, tmp_path / "peft", layers))


def test_pefts_update_is_transposed_with_its_weight(models, tmp_path):
    base = base_of("gpt2", models, tmp_path)
    weights = mx.load(str(base / "model.safetensors"))
    mx.eval(weights)
    weights = {
        name.removeprefix("model."): weight.T if ".c_" in name else weight
        for name, weight in weights.items()
    }
    mx.save_safetensors(str(base / "model.safetensors"), weights)
    layers = ["h.0.attn.c_attn", "h.1.attn.c_proj"]
    written = peft_and_none(base, tmp_path / "peft", layers, fan_in_fan_out=True)
    assert_each_matches(Rig(base), written)


def test_verify_compares_with_the_librarys_layers_if_it_can_load_them(models, folders, tmp_path):
    base = models / "llama"
    own = adapters.handle(folders[0]), adapters.load_mlx_lm(base, folders[0])
    peft, plain = peft_and_none(base, tmp_path / "peft", [Q_PROJ])
    runner = Rig(base).runner
    for adapter, model in own, peft, plain:
        actual = Reference(runner, False, None, adapter).expected(tokens(9), [1, 2]).logprobs
        assert abs(actual - reference.logprobs_of(model, tokens(9), [1, 2])).max() < TOLERANCE
    assert runner.adapters.loaded == [peft[0]]


class TestCost:
    def kernels_of_a_step(self, rig, row_adapters):
        for adapter in filter(None, row_adapters):
            rig.runner.adapters.require(adapter)
        rows = [rig.add(tokens(9, n), 99, adapter=each) for n, each in enumerate(row_adapters)]
        for sequence in rows:
            rig.step_until(sequence, 1)
        count = kernels(operations(rig.step))
        for sequence in rows:
            sequence.finished = True
        rig.drain()
        return count

    def test_kernels_do_not_grow_with_adapters_and_the_base_pays_none(self, models, folders):
        rig = Rig(models / "llama", prefix_bytes=0)
        four = list(map(adapters.handle, folders))
        plain = self.kernels_of_a_step(rig, [None] * 5)
        with_one = self.kernels_of_a_step(rig, [None, *[four[0]] * 4])
        assert self.kernels_of_a_step(rig, [None, *four]) == with_one
        # Two products and a mask for each layer, and the one comparison that makes the masks.
        assert with_one == plain + 3 * len(four[0].files.updates) + 1
        assert len(rig.runner.adapters.loaded) == 4
        assert self.kernels_of_a_step(rig, [None] * 5) == plain

    def test_adapters_are_held_once_and_idle_ones_go_when_memory_is_short(self, models, folders):
        rig = Rig(models / "llama", prefix_bytes=0)
        rig.run(tokens(9))
        mx.synchronize()
        before = mx.get_active_memory()
        four = list(map(adapters.handle, folders))
        for adapter in four:
            rig.add(tokens(9), 9, adapter=adapter)
        assert rig.engine.need().max_bytes > 4 * four[0].size
        rig.drain()
        mx.synchronize()
        size = four[0].size
        assert mx.get_active_memory() - before < 4.5 * size

        rig.run(tokens(9), adapter=four[0])
        rig.engine.set_cache_budget(2 * size)
        assert rig.runner.adapters.loaded == four[:1]
        mx.synchronize()
        assert mx.get_active_memory() - before < 1.5 * size
        rig.engine.set_cache_budget(0)
        assert not rig.runner.adapters.loaded

        rig.engine.set_cache_budget(2**30)
        model = adapters.load_mlx_lm(models / "llama", folders[2])
        assert adapters.error(rig, rig.run(tokens(9), adapter=four[2]), model) < TOLERANCE

    @pytest.mark.parametrize("is_peft", [False, True])
    def test_a_load_keeps_no_copy_of_the_file(
        self, is_peft, models, folders, tmp_path, monkeypatch
    ):
        """Trainers save float32, so beside a 16-bit model such a copy is twice the adapter."""
        monkeypatch.setattr(loading, "_TURN_BYTES", 1)
        model = TextModel(inspect(models / "llama", False), False, False)
        model.language_model.set_dtype(mx.bfloat16)
        mx.eval(model.language_model.parameters())
        folder = adapters.as_peft(folders[0], tmp_path, str) if is_peft else folders[0]
        adapter = adapters.handle(folder)
        gc.collect()
        mx.synchronize()
        held = [mx.get_active_memory()]
        for _ in loading.load(adapter, model, Targets.of(model)):
            mx.synchronize()
            held.append(mx.get_active_memory())
        # The layer that is being read exists in both types, and here it is a tenth of the adapter.
        assert adapter.size <= max(held) - held[0] < 1.6 * adapter.size


def test_each_adapter_has_its_own_prefixes_in_memory_and_on_disk(models, folders, tmp_path):
    disk = DiskCacheFolder(Settings(cache_dir=str(tmp_path), disk_cache_size=2**26))

    def cached(*chosen):
        rig = Rig(models / "llama", disk=DiskStore(disk, "model"))
        handles = [folder and adapters.handle(folder) for folder in chosen]
        counts = [rig.run(tokens(300), 1, adapter=each).num_cached for each in handles]
        rig.engine.close()
        return counts

    assert cached(None, folders[0], folders[1], folders[0]) == [0, 0, 0, 299]
    assert cached(folders[2], folders[1], None) == [0, 299, 299]


def test_a_reply_is_drafted_only_from_those_of_its_adapter(models, folders):
    rig = Rig(models / "llama", widths=(4,))
    first = adapters.handle(folders[0])
    # The same weights under another key, so that their replies are the same.
    twin = adapters.handle(folders[0])
    twin.key = "another"
    runs = [rig.run(tokens(9), 16, adapter=each, seed=1) for each in (first, twin, first)]
    assert reply(runs[0]) == reply(runs[1])
    assert runs[0].accepted == runs[1].accepted < runs[2].accepted


@pytest.mark.parametrize(
    ("layer", "a", "words"),
    [
        (Q_PROJ, mx.ones((48, 4)), "Was it trained on another"),
        ("model.layers.9.self_attn.q_proj", mx.ones((64, 4)), "no linear layer or embedding for"),
        (Q_PROJ, mx.full((64, 4), mx.nan), "not finite"),
        (Q_PROJ, mx.ones((64, 4), mx.int8), "as I8, not F32"),
        (Q_PROJ, mx.ones(64), "for no linear layer"),
    ],
)
def test_a_bad_adapter_fails_only_its_own_request(layer, a, words, models, tmp_path):
    tensors = {f"{layer}.lora_a": a, f"{layer}.lora_b": mx.ones((4, 64))}
    adapters.write(tmp_path, tensors, lora_parameters={"scale": 1})
    rig = Rig(models / "llama")
    stream = rig.add(tokens(9), 9)
    rig.step_until(stream, 2)
    rig.add(tokens(9), adapter=adapters.handle(tmp_path))
    (error,) = failures_beside(rig, stream)
    assert isinstance(error, ServeError) and words in error.message
    assert len(reply(stream)) == 9 and rig.error(stream) < TOLERANCE


def test_a_file_that_is_rewritten_during_its_load_fails_only_its_own_request(
    models, folders, tmp_path, monkeypatch
):
    monkeypatch.setattr(adapter_loader, "_SLICE_SECONDS", 0)
    folder = shutil.copytree(folders[0], tmp_path / "tuned")
    rig = Rig(models / "llama")
    stream = rig.add(tokens(9), 20)
    rig.step_until(stream, 2)
    rig.add(tokens(9), adapter=adapters.handle(folder))
    rig.step(2)
    # A read of MLX's own would now fail the stream's pass too, but only now and then.
    assert "Load" not in operations(rig.step)
    os.truncate(folder / "adapters.safetensors", 10_001)
    (error,) = failures_beside(rig, stream)
    assert "changed while it was being loaded" in error.message
    assert len(reply(stream)) == 20 and rig.error(stream) < TOLERANCE
