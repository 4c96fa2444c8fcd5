"""Writes a family's tiny checkpoint, with random weights."""

import copy

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_vlm.utils import update_module_configs

from scripts.sweep.families import merged, tiny_config
from tests.support import checkpoints, vision

_MAX_PARAMETERS = 25_000_000
# From id 260, as in sizes.toml: a picture's start, end and placeholder, a video's, and a sound's.
_MEDIA_TOKENS = [*vision.QWEN_TOKENS, "<|audio_pad|>"]
_MEDIA_NAMES = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_PROCESSOR = {"patch_size": 14}


def generates_text(family):
    """Whether it is a language model. mlx-vlm also has encoders, detectors and image generators."""
    model = getattr(family.module, "Model", None)
    return family.library == "mlx-lm" or hasattr(model, "get_input_embeddings")


def build(family, folder):
    """Write the checkpoint. Raises if the family's configuration cannot be filled."""
    config, extras = tiny_config(family), family.extras
    specials = checkpoints.SPECIALS + extras.get("tokens", _MEDIA_TOKENS)
    weights = _random_weights(_architecture(family, copy.deepcopy(config)))
    named = extras.get("named", {} if "tokens" in extras else _MEDIA_NAMES)
    checkpoints.save(folder, config, weights, specials, named)
    if family.library == "mlx-vlm":
        processor = merged(_PROCESSOR, extras.get("preprocessor", {}))
        checkpoints.write_json(folder / "preprocessor_config.json", **processor)
        if "processor" in extras:
            checkpoints.write_json(folder / "processor_config.json", **extras["processor"])
        if tokenizer := extras.get("tokenizer"):
            checkpoints.write_json(folder / "tokenizer_config.json", **tokenizer)
        (folder / "chat_template.jinja").write_text(vision.template(image=marker(family)))


def marker(family):
    """What its chat template writes for a picture."""
    return family.extras.get("marker", vision.QWEN_IMAGE)


def _architecture(family, config):
    """The library's model, built from a config as its loader builds it."""
    module = family.module
    mx.random.seed(0)
    if family.library == "mlx-lm":
        return module.Model(module.ModelArgs.from_dict(config))
    config.setdefault("text_config", config.pop("llm_config", {}))
    config = {"vision_config": {}, "audio_config": {}} | config
    parts = ["text", "vision", "perceiver", "projector", "audio"]
    parsed = module.ModelConfig.from_dict(config)
    return module.Model(update_module_configs(parsed, module, config, parts))


def _random_weights(model):
    weights = dict(tree_flatten(model.parameters()))
    if _size(weights) > _MAX_PARAMETERS and "language_model" in model:
        # Some towers have a fixed size. The library loads a checkpoint without them, for text.
        towers = tuple(
            f"{name}."
            for name, part in model.items()
            if isinstance(part, nn.Module) and name != "language_model"
        )
        weights = {name: weights[name] for name in weights if not name.startswith(towers)}
    if _size(weights) > _MAX_PARAMETERS:
        largest = max(weights, key=lambda name: weights[name].size)
        raise ValueError(f"it is not tiny: {largest} is {weights[largest].shape}")
    random = np.random.default_rng(0)

    def drawn(weight):
        # Many families start a matrix at zero, and at the usual scale attention is nearly uniform.
        # Either would hide a wrong position.
        if weight.ndim < 2 or not mx.issubdtype(weight.dtype, mx.floating):
            return weight
        noise = random.standard_normal(weight.shape, np.float32)
        return mx.array(noise * min(1.2 * weight.shape[-1] ** -0.5, 0.3))

    return {name: drawn(weight) for name, weight in weights.items()}


def _size(weights):
    return sum(weight.size for weight in weights.values())
