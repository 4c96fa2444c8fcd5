"""Layer state that cannot be cut at a token, and so is saved and restored whole."""

import copy
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlxserve.engine.kv_cache.buffers import Arrays, copied


class RecurrentLayers:
    """The library's own `ArraysCache` objects, whose arrays have one entry for each row.

    Between passes their `lengths` and `left_padding` stay unset. Set, those are counted down lazily
    at each step, which pins a Metal buffer for each layer and token.
    """

    def __init__(self) -> None:
        self.layers: list[Any] = []

    def state(self) -> Arrays:
        """All rows' state, in new array objects: a model may assign into those that it is given."""
        return [copy.copy(array) for layer in self.layers for array in layer.cache]

    def restore(self, state: Arrays) -> None:
        remaining = iter(state)
        for layer in self.layers:
            layer.cache = [copy.copy(next(remaining)) for _ in layer.cache]

    def gather(self, rows: Sequence[tuple[Arrays, int]]) -> None:
        """Become these rows of these states."""
        columns = zip(*(_row(state, row) for state, row in rows), strict=True)
        self.restore([None if own[0] is None else mx.concatenate(list(own)) for own in columns])

    def snapshot(self, row: int) -> Arrays:
        return copied(_row(self.state(), row))


def _row(state: Arrays, row: int) -> Arrays:
    return [None if array is None else array[row : row + 1] for array in state]
