"""Drafters' weights: found and read as they are published, quantized as they load, and counted."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten, tree_map

from mlxserve.engine.runner import ModelRunner
from mlxserve.engine.spec_decode.loading import load_drafter
from mlxserve.hub.catalog.drafter_choice import find_drafters
from mlxserve.hub.checkpoint.drafter_memory import added_bytes, drafter_cache_shape, load_bits
from mlxserve.hub.checkpoint.drafters import DrafterFiles
from mlxserve.models.arrays import bytes_in
from mlxserve.settings.declared import Settings
from tests.support import checkpoints, drafters
from tests.support.drafting import largest_error, record_rounds
from tests.support.engine import Rig, text_model, tokens

FOUR_BITS = {"quantization": {"bits": 4, "group_size": 64}}
# A head's file, the prefix of its names, whether its norms have their 1, and the file's metadata.
LAYOUTS = [
    ("model.safetensors", "mtp.", False, None),
    ("model.safetensors", "language_model.mtp.", True, {"format": "mlx"}),
    ("mtp.safetensors", "mtp.", False, {"format": "mlx"}),
    ("model-mtp.safetensors", "mtp.", True, None),
    ("mtp/weights.safetensors", "", False, None),
    ("optiq/mtp.safetensors", "mtp.", False, None),
]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("drafters")
    return lambda name: drafters.build(root, name)


def qwen_head(prefix="", shifted=True, module=None):
    module = module or drafters.module_for(drafters.DRAFTERS["mtp"][1])
    tensors = {}
    for name, array in tree_flatten(module.parameters()):
        tensors[prefix + name] = array - 1 if "norm" in name and not shifted else array
    return tensors


def found(target):
    return next(iter(find_drafters(target, Settings(cache_dir=str(target)))), None)


def error_of(name, target, files):
    """How far the logits of these files are from the library's, for the drafter of this name."""
    rig = Rig(target, widths=[3], draft=files)
    rounds = record_rounds(rig)
    rig.run(tokens(9), 4)
    return largest_error(name, target, rounds)


@pytest.mark.parametrize(("file", "prefix", "shifted", "metadata"), LAYOUTS)
def test_qwens_head_in_each_layout(pair, tmp_path, file, prefix, shifted, metadata):
    plain, _ = pair("mtp")
    target = checkpoints.copy(plain, tmp_path / "model")
    drafters.add_tensors(target, file, qwen_head(prefix, shifted), metadata)
    assert error_of("mtp", plain, found(target)) < 1e-3


def test_a_folders_norms_are_judged_by_their_values_too(pair, tmp_path):
    plain, files = pair("mtp")
    folder = checkpoints.copy(files.folder, tmp_path / "head")
    mx.save_safetensors(str(folder / "model.safetensors"), qwen_head(shifted=False))
    assert error_of("mtp", plain, DrafterFiles(files.kind, folder)) < 1e-3


@pytest.mark.parametrize(
    ("config", "is_found"),
    [
        ({"mtp_file": "extra/head.safetensors"}, True),
        ({"mlx_lm_extra_tensors": {"mtp_file": "extra/head.safetensors"}}, True),
        ({"mtp_file": "../model/extra/head.safetensors"}, False),
        ({"mtp_file": "extra/absent.safetensors"}, False),
    ],
)
def test_the_config_may_name_a_file_inside_the_checkpoint(pair, tmp_path, config, is_found):
    target = checkpoints.copy(pair("mtp")[0], tmp_path / "model", **config)
    files = drafters.add_tensors(target, "extra/head.safetensors", qwen_head("mtp."))
    assert found(target) == (files if is_found else None)


@pytest.mark.parametrize("name", ["mtp-glm", "mtp-nemotron"])
def test_glms_and_nemotrons_heads_among_their_models_weights(pair, tmp_path, name):
    target = checkpoints.copy(pair(name)[0], tmp_path / "model")
    assert found(target) is None
    drafters.add_tensors(target, "model.safetensors", drafters.published_head(name))
    assert error_of(name, target, found(target)) < 1e-3


def test_each_layer_is_read_as_it_was_quantized(pair, tmp_path, monkeypatch):
    schemes = {
        "layers.0.self_attn.q_proj": {"bits": 8, "group_size": 32},
        "layers.0.self_attn.o_proj": {"bits": 5, "group_size": 64},
        "layers.0.mlp.up_proj": {"bits": 4, "group_size": 32, "mode": "mxfp4"},
        "layers.0.mlp.down_proj": {"bits": 4, "group_size": 64},
    }
    module, (plain, _) = drafters.module_for(drafters.DRAFTERS["mtp"][1]), pair("mtp")
    nn.quantize(module, class_predicate=lambda path, _: schemes.get(path, False))
    table = {f"language_model.mtp.{path}": scheme for path, scheme in schemes.items()}
    target = checkpoints.copy(plain, tmp_path / "m", quantization=FOUR_BITS["quantization"] | table)
    head = qwen_head("language_model.mtp.", module=module)
    files = drafters.add_tensors(target, "model.safetensors", head)
    monkeypatch.setattr(drafters, "module_for", lambda _: module)
    assert error_of("mtp", plain, files) < 1e-3
    assert load_bits(files, FOUR_BITS, float32=False) is None


def in_half_precision(source, folder, dtype=mx.bfloat16):
    def narrowed(array):
        return array.astype(dtype) if array.dtype == mx.float32 else array

    checkpoints.copy(source, folder)
    weights = tree_map(narrowed, mx.load(str(source / "model.safetensors")))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    return folder


@pytest.mark.parametrize("name", drafters.DRAFTERS)
def test_the_estimate_is_what_a_quantized_drafter_takes(pair, tmp_path, name):
    plain, files = pair(name)
    files = DrafterFiles(files.kind, in_half_precision(files.folder, tmp_path / "drafter"))
    runner = ModelRunner(text_model(in_half_precision(plain, tmp_path / "target"), float32=False))
    bits = load_bits(files, FOUR_BITS, float32=False)
    runner.attach(drafter := load_drafter(files, runner.model, runner.traits, False, bits))
    assert added_bytes(files, FOUR_BITS) == bytes_in(drafter.module.parameters())
    assert added_bytes(files, FOUR_BITS) < added_bytes(files, {})
    assert drafter_cache_shape(files).token_bytes(2) == bytes_in(drafter.empty_slot)


def test_a_head_among_its_models_weights_is_counted_once(pair, tmp_path):
    plain, alone = pair("mtp-glm")
    target = checkpoints.copy(plain, tmp_path / "model")
    head = drafters.published_head("mtp-glm")
    files = drafters.add_tensors(target, "model.safetensors", head)
    for config in ({}, FOUR_BITS):
        assert bytes_in(head) + added_bytes(files, config) == added_bytes(alone, config)


@pytest.mark.parametrize(
    ("target", "bits"),
    [
        ({}, None),
        ({"quantization": {"bits": 2}}, 4),
        ({"quantization": {"bits": 6}}, 8),
        ({"quantization_config": {"quant_method": "mxfp4"}}, 4),
        ({"quantization_config": {"quant_method": "fp8"}}, 8),
    ],
)
def test_the_bits_follow_the_targets(pair, target, bits):
    _, files = pair("dflash")
    assert load_bits(files, target, float32=False) == bits
    assert load_bits(files, target, float32=True) is None


def test_routers_stay_exact_and_the_joining_projection_gets_eight_bits(pair, tmp_path):
    plain, files = pair("mtp-glm")
    runner = ModelRunner(text_model(in_half_precision(plain, tmp_path / "target"), float32=False))
    module = load_drafter(files, runner.model, runner.traits, False, bits=4).module
    experts = module.layers[0].mlp
    assert (module.eh_proj.bits, experts.switch_mlp.up_proj.bits) == (8, 4)
    assert experts.gate.weight.dtype == mx.bfloat16
    assert experts.gate.e_score_correction_bias.dtype == mx.float32


def test_a_block_drafter_does_not_overflow_beside_a_float16_model(pair, tmp_path):
    plain, files = pair("dflash2")
    folder = checkpoints.copy(files.folder, tmp_path / "drafter")
    weights = mx.load(str(files.folder / "model.safetensors"))
    weights["fc.weight"] *= 1e5
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    target = in_half_precision(plain, tmp_path / "target", mx.float16)
    rig = Rig(target, float32=False, widths=[3], draft=DrafterFiles(files.kind, folder))
    rounds = record_rounds(rig)
    rig.run(tokens(9), 4)
    assert rounds and all(mx.isfinite(own[0][0]).all() for _, _, own in rounds)
