"""Shrinks the vision towers whose size is written in mlx-vlm's code, and not in a config."""

import contextlib
import functools
import importlib
from unittest import mock


def shrunk(family):
    """A context in which this family's tower is built small."""
    shrink = _SHRINKERS.get(family.key)
    stack = contextlib.ExitStack()
    for patch in shrink(family) if shrink else []:
        stack.enter_context(patch)
    return stack


def _submodule(family, name):
    return importlib.import_module(f"{family.module.__name__}.{name}")


def _mobilenet(family):
    """Gemma 3n's tower, with one narrow block a stage, and 16 tokens for a picture."""
    vision = _submodule(family, "vision")
    stages = [
        [vision.EdgeResidualConfig(kernel_size=1, filters=8, strides=stride, expand_ratio=1)]
        for stride in (2, 1, 1, 2)
    ]
    fusion = functools.partial(
        vision.MobileNetV5MultiScaleFusionAdapter, in_chs=[16], out_chs=32, output_resolution=(4, 4)
    )
    return [
        mock.patch.multiple(
            vision,
            gemma3n_mobilenet_def=lambda: stages,
            MobileNetV5MultiScaleFusionAdapter=lambda **_: fusion(),
        )
    ]


def _sam(family):
    """DeepSeek-OCR's first encoder, with one windowed layer."""
    model = importlib.import_module("mlx_vlm.models.deepseekocr.deepseekocr")
    small = functools.partial(
        model.SAMViTConfig, image_size=128, width=32, layers=1, heads=2, global_attn_indexes=()
    )
    return [mock.patch.object(model, "SAMViTConfig", small)]


def _fastvit(family):
    config = _submodule(family, "config").VisionConfig
    return [mock.patch.multiple(config, layers=[1] * 5, embed_dims=[32, 32, 32, 32, 32])]


_SHRINKERS = {
    "mlx-vlm/deepseekocr": _sam,
    "mlx-vlm/fastvlm": _fastvit,
    "mlx-vlm/gemma3n": _mobilenet,
    "mlx-vlm/unlimited_svg": _sam,
}
