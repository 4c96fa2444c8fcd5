"""Helpers for MLX arrays: finding, measuring, comparing and moving them."""

import io
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import mlx.core as mx

T = TypeVar("T")

# From this many tokens on, a second copy of a KV cache is worth some work to avoid.
LONG_TOKENS = 1024
_TURNS = 16
# Relative errors. The first allows for a GPU that runs float32 products as TF32.
_FLOAT32_TOLERANCE = 5e-3
_HALF_TOLERANCE = 5e-2


def arrays_in(value: Any) -> list[mx.array]:
    """Every array inside nested containers and objects, such as a cache class we don't know."""
    if isinstance(value, mx.array):
        return [value]
    if isinstance(value, list | tuple):
        return [array for item in value for array in arrays_in(item)]
    if isinstance(value, dict):
        return arrays_in(list(value.values()))
    if hasattr(value, "__dict__"):
        return arrays_in(vars(value))
    return []


def bytes_in(value: Any) -> int:
    return sum(array.nbytes for array in arrays_in(value))


def convert_in_turn(
    buffers: list[mx.array | None], convert: Callable[[int, mx.array], T], tokens: int
) -> list[T | None]:
    """Replace a KV cache's buffers by what `convert` makes of each, given its index.

    `buffers` is emptied as the work goes on. If they hold many tokens, the results are evaluated a
    few at a time, so that the old and the new never both exist whole.
    """
    results: list[T | None] = []
    stride = max(len(buffers) // _TURNS, 1)
    while buffers:
        buffer = buffers.pop(0)
        results.append(None if buffer is None else convert(len(results), buffer))
        del buffer
        ends_turn = len(results) % stride == 0 or not buffers
        if tokens >= LONG_TOKENS and ends_turn:
            mx.eval(results[-stride:])
    return results


def primitives(*outputs: Any) -> Counter[str]:
    """How often each operation occurs in the lazy graph behind these arrays."""
    graph = io.StringIO()
    mx.export_to_dot(graph, *arrays_in(outputs))
    return Counter(re.findall(r'\[label ="([^"]*)", shape=rectangle', graph.getvalue()))


def all_finite(arrays: list[mx.array]) -> mx.array:
    """A lazy flag: whether no number in these arrays is infinite or NaN."""
    extremes = []
    for array in arrays:
        if array.size and mx.issubdtype(array.dtype, mx.floating):
            # A NaN shows in both, and neither needs a temporary of the array's size.
            extremes += [array.min(), array.max()]
    if not extremes:
        return mx.array(True)
    return mx.isfinite(mx.stack(extremes)).all()


def activation_type(module: Any) -> mx.Dtype:
    """The type that a module computes in: the narrowest among its weights."""
    types = {array.dtype for array in arrays_in(module.parameters())}
    return next(dtype for dtype in (mx.bfloat16, mx.float16, mx.float32) if dtype in types)


def dtype_name(array: mx.array) -> str:
    return str(array.dtype).removeprefix("mlx.core.")


def agree(first: mx.array, second: mx.array) -> bool:
    """Whether two arrays differ by no more than their number type's rounding explains."""
    if first.shape != second.shape:
        return False
    tolerance = _FLOAT32_TOLERANCE if first.dtype == mx.float32 else _HALF_TOLERANCE
    first, second = first.astype(mx.float32), second.astype(mx.float32)
    return bool(mx.square(first - second).sum() <= tolerance**2 * mx.square(first).sum())
