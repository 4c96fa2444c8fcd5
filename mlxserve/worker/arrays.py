"""Finds and measures the MLX arrays inside nested values."""

from typing import Any

import mlx.core as mx


def arrays_in(value: Any) -> list[mx.array]:
    """Every array inside nested containers and objects, such as a cache class we don't know."""
    if isinstance(value, mx.array):
        return [value]
    if isinstance(value, list | tuple):
        return [array for item in value for array in arrays_in(item)]
    if isinstance(value, dict):
        return arrays_in(list(value.values()))
    return arrays_in(vars(value)) if hasattr(value, "__dict__") else []


def bytes_in(value: Any) -> int:
    return sum(array.nbytes for array in arrays_in(value))
