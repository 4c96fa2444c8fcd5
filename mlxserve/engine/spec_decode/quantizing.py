"""Quantizes a drafter as it loads. `hub/checkpoint/drafter_memory.py` says which layers and how."""

from typing import Any

from mlx.nn.layers.quantized import quantize

from mlxserve.hub.checkpoint.drafter_memory import GROUP_SIZE, layer_bits


def quantize_drafter(module: Any, bits: int | None) -> None:
    """Quantize a module in place. Its weights may still be lazy. With no `bits`, do nothing."""
    if bits is None:
        return

    def options_for(path: str, layer: Any) -> dict[str, int] | bool:
        if not hasattr(layer, "to_quantized"):
            return False
        own_bits = layer_bits(f"{path}.weight", layer.weight.shape, bits)
        if own_bits is None:
            return False
        return {"bits": own_bits, "group_size": GROUP_SIZE}

    quantize(module, class_predicate=options_for)
