"""The verdict on a quantization scheme, held against what the libraries really load."""

import json

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model as load_text
from mlx_vlm.utils import load_model as load_vision

from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.files import read_header
from mlxserve.hub.checkpoint.quantization import why_unreadable
from tests.support import checkpoints

GROUP = 32
SHIFTS = mx.arange(8, dtype=mx.uint32) * 4


def fp8(weight, scale_name, scale_shape):
    scale = mx.abs(weight).max() / 400
    return {"weight": mx.to_fp8(weight / scale), scale_name: mx.full(scale_shape, scale)}


def fp8_by_channel(weight):
    return fp8(weight, "weight_scale", (len(weight), 1))


def fp8_by_block(weight):
    return fp8(weight, "weight_scale_inv", [-(-size // 128) for size in weight.shape])


def int4(weight):
    """Levels from 0 to 15 around 8, and a scale for each group."""
    scale = mx.abs(weight).max() / 7
    levels = (mx.round(weight / scale) + 8).astype(mx.uint32)
    return levels, mx.full((len(weight), weight.shape[1] // GROUP), scale)


def packed(levels, order=range(8)):
    return (levels.reshape(len(levels), -1, 8)[..., mx.array(list(order))] << SHIFTS).sum(-1)


def compressed_int4(weight):
    levels, scales = int4(weight)
    shape = mx.array(weight.shape)
    return {"weight_packed": packed(levels), "weight_scale": scales, "weight_shape": shape}


def awq(weight):
    levels, scales = int4(weight)
    return {"qweight": packed(levels.T, [0, 2, 4, 6, 1, 3, 5, 7]), "scales": scales.T}


def gptq(weight):
    levels, scales = int4(weight)
    groups = mx.arange(weight.shape[1]) // GROUP
    return {"qweight": packed(levels).T, "scales": scales.T, "g_idx": groups}


_INT4 = {"group_0": {"weights": {"type": "int", "num_bits": 4, "group_size": GROUP}}}
_COMPRESSED = {"quant_method": "compressed-tensors"}
_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
# Each scheme's config, what it makes of a layer's weight, and the models that run with it.
SCHEMES = {
    "fp8 by channel": (_COMPRESSED | {"format": "float-quantized"}, fp8_by_channel, ["qwen3-vl"]),
    "fp8 by block": (_BLOCKS, fp8_by_block, ["qwen3-vl"]),
    "fp8 unannounced": (None, lambda weight: {"weight": mx.to_fp8(weight)}, []),
    "widened again": (_BLOCKS, lambda weight: {"weight": weight}, ["llama", "qwen3-vl"]),
    "int4": (
        _COMPRESSED | {"format": "pack-quantized", "config_groups": _INT4},
        compressed_int4,
        ["qwen3-vl"],
    ),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP}, awq, ["llama"]),
    "gptq": ({"quant_method": "gptq", "bits": 4, "group_size": GROUP}, gptq, []),
    "modelopt fp8": ({"quant_method": "modelopt", "quant_algo": "FP8"}, fp8_by_channel, []),
}


def quantized(source, target, scheme, convert):
    """A copy of a checkpoint in which the decoder's last projections are in this scheme."""
    checkpoints.copy(source, target, **{"quantization_config": scheme} if scheme else {})
    tensors = {}
    for name, weight in mx.load(str(source / "model.safetensors")).items():
        if name.endswith("down_proj.weight"):
            layer = name.removesuffix("weight")
            tensors |= {layer + part: array for part, array in convert(weight).items()}
        else:
            tensors[name] = weight
    file = target / "model.safetensors"
    mx.save_safetensors(str(file), tensors)
    header, start = read_header(file)
    text = json.dumps(header).replace('"U8"', '"F8_E4M3"').encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + file.read_bytes()[start:])
    return target


def logits(folder, name):
    tokens = mx.array([[5, 6, 7, 8]])
    if name == "qwen3-vl":
        return load_vision(folder).language_model(tokens).logits
    return load_text(folder)[0](tokens)


def library_is_right(original, folder, name):
    try:
        found = logits(folder, name)
    except (ValueError, KeyError):
        return False
    expected = logits(original, name)
    return (mx.linalg.norm(found - expected) / mx.linalg.norm(expected)).item() < 0.3


@pytest.mark.parametrize("name", ["llama", "qwen3-vl"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_is_unsupported_unless_its_library_reads_it(models, tmp_path, scheme, name):
    config, convert, running = SCHEMES[scheme]
    folder = quantized(models / name, tmp_path / name, config, convert)
    entry = Entry.at(name, folder)
    assert entry.checkpoint.fault is None
    assert (entry.checkpoint.unsupported is None) == (name in running)
    assert library_is_right(models / name, folder, name) == (name in running)


@pytest.mark.parametrize(
    ("family", "scheme", "is_read"),
    [
        ("deepseek_v3", _BLOCKS, True),
        ("kimi_k2", _BLOCKS, True),
        ("kimi_k25", _COMPRESSED | {"format": "pack-quantized"}, True),
        ("gpt_oss", {"quant_method": "mxfp4"}, True),
        ("qwen3_moe", _BLOCKS, False),
        ("ministral3", _BLOCKS, False),
    ],
)
def test_some_families_read_a_scheme_themselves(tmp_path, family, scheme, is_read):
    config = {"model_type": family, "quantization_config": scheme}
    assert (why_unreadable(tmp_path, config, "mlx_lm") is None) == is_read
