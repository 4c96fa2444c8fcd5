"""Puts an adapter's whole tensors in the place of a model's own, as a full fine-tune needs."""

from typing import Any

import mlx.core as mx
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.utils import tree_flatten

from mlxserve.hub.checkpoint.adapter import Adapter
from mlxserve.hub.checkpoint.files import broken
from mlxserve.models.lora.mapping import Tensors, misfit, sanitized
from mlxserve.models.lora.targets import Target, Targets


def replace_weights(files: Adapter, module: Any) -> None:
    """Change a model before its weights are read. It then serves only this adapter."""
    stored: Any = mx.load(str(files.file))
    tensors = {name: stored[tensor] for name, tensor in files.replacements.items()}
    targets = Targets(module, getattr(module, "language_model", module))
    if files.format == "peft":
        tensors = _from_transformers(files, tensors, targets)
    for name, tensor in tensors.items():
        layer_name, _, parameter = name.rpartition(".")
        target = targets.find(layer_name)
        is_float_weight = parameter == "weight" and mx.issubdtype(tensor.dtype, mx.floating)
        if target and is_float_weight and "scales" in target.site.layer:
            _unquantize(target, tensor.dtype)

    own = dict(tree_flatten(module.parameters()))
    for name, tensor in tensors.items():
        if name not in own:
            raise misfit(files, f"it has no parameter {name}")
        if own[name].shape != tensor.shape:
            shapes = f"{list(own[name].shape)}, and the adapter's is {list(tensor.shape)}"
            raise misfit(files, f"its {name} is {shapes}")
    converted = [(name, tensor.astype(own[name].dtype)) for name, tensor in tensors.items()]
    module.load_weights(converted, strict=False)


def _from_transformers(files: Adapter, tensors: Tensors, targets: Targets) -> Tensors:
    """PEFT's tensors under the library's names.

    Only those of linear layers and embeddings: some families convert others as they load, such as
    norms, and decide that from tensors which an adapter does not hold.
    """
    converted = sanitized(targets, tensors)
    if not any("lm_head" in name for name in converted):
        # It drops a tied head.
        converted |= {name: tensor for name, tensor in tensors.items() if "lm_head" in name}
    untouched = set(map(id, tensors.values()))
    by_target: dict[tuple[Target, str], mx.array] = {}
    for name, tensor in converted.items():
        layer_name, _, parameter = name.rpartition(".")
        target = targets.find(layer_name)
        if target is None or target.kind == "experts":
            cause = f"holds {name} whole, which only a linear layer or an embedding may be"
            raise broken(files.file, f"{cause}: merge it into the model")
        is_transposed = files.config.get("fan_in_fan_out") and id(tensor) in untouched
        if is_transposed and target.kind == "linear":
            tensor = tensor.T
        by_target[target, parameter] = tensor
    _require_still_tied(files, by_target, targets)
    return {f"{target.site.name}.{name}": tensor for (target, name), tensor in by_target.items()}


def _require_still_tied(
    files: Adapter, tensors: dict[tuple[Target, str], mx.array], targets: Targets
) -> None:
    """PEFT trains a copy of a module that it saves, and so unties an output head."""
    head = targets.find("lm_head")
    if head is None or head.kind != "head":
        return
    both = [tensors.get((Target(head.site, kind), "weight")) for kind in ("lookup", "head")]
    saved = [tensor for tensor in both if tensor is not None]
    if len(saved) == 2:
        is_tied = bool(mx.array_equal(*saved))
    else:
        is_tied = not saved or not files.config.get("modules_to_save")
    if not is_tied:
        cause = "its `modules_to_save` untie the output head from the embedding"
        raise broken(files.file, f"{cause}: merge it into the model")


def _unquantize(target: Target, dtype: mx.Dtype) -> None:
    """Put a plain layer with no weights yet in the place of a quantized one."""
    site = target.site
    outputs, inputs = target.shape[-2:]
    layer: Any
    if target.kind == "linear":
        layer = Linear(inputs, outputs, bias="bias" in site.layer)
    elif target.kind == "lookup":
        layer = Embedding(inputs, outputs)
    else:
        return
    layer.set_dtype(target.dtype or dtype)
    if "bias" in site.layer:
        layer.bias = site.layer.bias
    site.parent[site.key] = layer.eval()
