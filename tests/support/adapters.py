"""Writes random adapters in each format, with a model that has them applied as its library does."""

import json
import math

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from mlx_lm.utils import load_model

from mlxserve.hub.checkpoint.adapter import inspect_adapter
from mlxserve.models.lora.handle import Lora
from tests.support import checkpoints, reference


def write(folder, tensors, file="adapters.safetensors", **config):
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / file), tensors)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def trained(model, seed):
    """A model's trainable tensors, each moved by noise."""
    mx.random.seed(seed)
    tensors = tree_flatten(model.trainable_parameters())
    return {name: tensor + 0.05 * mx.random.normal(tensor.shape) for name, tensor in tensors}


def write_mlx_lm(base, folder, seed=0, rank=4, keys=None, num_layers=-1, kind="lora"):
    """Write an adapter as `mlx_lm.lora` does. Returns the model that mlx-lm loads with it."""
    parameters = {"rank": rank, "scale": 2.0, "dropout": 0.5} | ({"keys": keys} if keys else {})
    model = load_model(base)[0].freeze()
    linear_to_lora_layers(model, num_layers, parameters, use_dora=kind == "dora")
    config = {"fine_tune_type": kind, "num_layers": num_layers, "lora_parameters": parameters}
    write(folder, trained(model, seed), **config)
    return load_mlx_lm(base, folder)


def load_mlx_lm(base, folder):
    return load_adapters(load_model(base)[0], str(folder)).eval()


def write_mlx_vlm(base, folder, seed=0, **options):
    """Write an adapter as mlx-vlm's trainer does. Returns the model that mlx-vlm loads with it."""
    # It takes seconds to import.
    from mlx_vlm import utils
    from mlx_vlm.trainer import peft

    model = peft.get_peft_model(utils.load_model(base), rank=4, alpha=8, verbose=False, **options)
    model.load_weights(list(trained(model, seed).items()), strict=False)
    peft.save_adapter(model, folder / "adapters.safetensors")
    return peft.load_adapters(utils.load_model(base), folder).eval()


def write_peft(base, folder, layers, seed=0, ranks=None, alphas=None, whole=(), **options):
    """Write PEFT's adapter for a checkpoint's layers, and beside it the two merged by its formula.

    `ranks` and `alphas` are those that the patterns among `options` should give, by layer.
    `whole` are tensors that it trains too. Returns the merged checkpoint's folder.
    """
    mx.random.seed(seed)
    weights = mx.load(str(base / "model.safetensors"))
    tensors = {}
    for layer in layers:
        is_embedding = "embed" in layer
        is_transposed = is_embedding or options.get("fan_in_fan_out")
        weight = weights[f"{layer}.weight"]
        weight = weight.T if is_transposed else weight
        rank, alpha = (ranks or {}).get(layer, 4), (alphas or {}).get(layer, 8)
        scale = alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)
        a = 0.1 * mx.random.normal((rank, weight.shape[1]))
        b = 0.1 * mx.random.normal((weight.shape[0], rank))
        form = "lora_embedding_{}" if is_embedding else "lora_{}.weight"
        tensors |= {f"{layer}.{form.format('A')}": a, f"{layer}.{form.format('B')}": b}
        weight = weight + scale * b @ a
        if options.get("use_dora"):
            lengths = mx.linalg.norm(weight, axis=1)
            magnitude = lengths * mx.random.uniform(0.8, 1.2, lengths.shape)
            tensors[f"{layer}.lora_magnitude_vector"] = magnitude
            weight = weight * (magnitude / lengths)[:, None]
        if options.get("lora_bias"):
            tensors[f"{layer}.lora_B.bias"] = bias = 0.1 * mx.random.normal(weight.shape[:1])
            weights[f"{layer}.bias"] += scale * bias
        weights[f"{layer}.weight"] = weight.T if is_transposed else weight
    for name in whole:
        tensors[name] = weights[name] = weights[name] + 0.05 * mx.random.normal(weights[name].shape)
    tensors = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8} | options
    write(folder, tensors, "adapter_model.safetensors", **config)
    merged = checkpoints.copy(base, folder.with_name(f"{folder.name}-merged"))
    mx.save_safetensors(str(merged / "model.safetensors"), weights)
    return merged


def as_peft(source, folder, rename):
    """Write an MLX adapter of rank 4 and scale 2 again as PEFT would, under transformers' names."""
    tensors = {}
    for name, tensor in mx.load(str(source / "adapters.safetensors")).items():
        layer, _, matrix = name.rpartition(".lora_")
        tensors[f"base_model.model.{rename(layer)}.lora_{matrix.upper()}.weight"] = tensor.T
    return write(folder, tensors, "adapter_model.safetensors", peft_type="LORA", r=4, lora_alpha=8)


def handle(folder):
    """What a sequence is given for the adapter in a folder."""
    files = inspect_adapter(folder)
    assert not files.fault
    return Lora(files, str(folder), files.weight_bytes)


def error(rig, sequence, model):
    """How far a sequence's log-probabilities are from those that this model gives."""
    prompt, reply = (
        sequence.tokens[: sequence.prompt_length],
        sequence.tokens[sequence.prompt_length :],
    )
    return reference.difference(reference.logprobs_of(model, prompt, reply), rig.scored(sequence))
