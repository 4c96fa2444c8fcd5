"""Layer state that cannot be cut at a token: it is saved and restored whole."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import mlx.core as mx

from mlxserve.worker.generate.kv_cache.attention import join


class RecurrentLayers:
    """The library's own ArraysCache objects, whose arrays have one entry a row.

    Rows are never padded in time, so `lengths` and `left_padding` stay unset. Set, they are
    counted down lazily at each step, which pins a Metal buffer for each layer and token.
    """

    def __init__(self) -> None:
        self.layers: list[Any] = []

    def buffers(self) -> list[mx.array | None]:
        return [array for layer in self.layers for array in layer.cache]

    def gather(self, seats: Sequence[tuple[Self, int]]) -> None:
        self.choose([(source.buffers(), row) for source, row in seats])

    def choose(self, rows: Sequence[tuple[list[mx.array | None], int]]) -> None:
        """Become these rows of these states."""
        parts = [_row(state, row) for state, row in rows]
        self._install([join(each, axis=0) for each in zip(*parts, strict=True)])

    def snapshot(self, row: int) -> list[mx.array | None]:
        return [None if each is None else mx.contiguous(each) for each in _row(self.buffers(), row)]

    def state(self) -> list[mx.array | None]:
        """New array objects, because a model may assign into the ones that it is given."""
        return list(map(copy.copy, self.buffers()))

    def restore(self, saved: list[mx.array | None]) -> None:
        self._install(list(map(copy.copy, saved)))

    def _install(self, arrays: list[mx.array | None]) -> None:
        remaining = iter(arrays)
        for layer in self.layers:
            layer.cache = [next(remaining) for _ in layer.cache]


def _row(state: list[mx.array | None], row: int) -> list[mx.array | None]:
    return [None if array is None else array[row : row + 1] for array in state]
