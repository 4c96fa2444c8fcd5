"""Layer state that cannot be cut at a token: it is saved and restored whole."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import mlx.core as mx

from mlxserve.worker.engine.attention import join


class RecurrentLayers:
    """The library's own ArraysCache objects, whose arrays have one entry a row.

    Rows are never padded in time, so `lengths` and `left_padding` stay unset. Set, they are
    counted down lazily at each step, which pins a Metal buffer for each layer and token.
    """

    def __init__(self) -> None:
        self.layers: list[Any] = []

    def buffers(self) -> list[mx.array | None]:
        return [array for layer in self.layers for array in layer.cache]

    def gather(self, sources: Sequence[tuple[Self, Sequence[int]]]) -> None:
        parts = [source._take(rows) for source, rows in sources]
        self._install([join(each, axis=0) for each in zip(*parts, strict=True)])

    def snapshot(self, row: int) -> list[mx.array | None]:
        return self._take([row])

    def restore(self, saved: list[mx.array | None]) -> None:
        # New array objects, because a model may assign into the ones that it is given.
        self._install([copy.copy(array) for array in saved])

    def _take(self, rows: Sequence[int]) -> list[mx.array | None]:
        picked = mx.array(list(rows))
        return [None if array is None else array[picked] for array in self.buffers()]

    def _install(self, arrays: list[mx.array | None]) -> None:
        remaining = iter(arrays)
        for layer in self.layers:
            layer.cache = [next(remaining) for _ in layer.cache]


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
