"""Layer state that cannot be cut at a token, and so is saved and restored whole."""

import copy
from typing import Any

from mlxserve.engine.kv_cache.buffers import copied
from mlxserve.models.recurrence import State, rows_of


class RecurrentLayers:
    """The library's own `ArraysCache` objects, whose arrays have one entry for each row.

    Between passes their `lengths` and `left_padding` stay unset. Set, those are counted down lazily
    at each step, which pins a Metal buffer for each layer and token.
    """

    def __init__(self) -> None:
        self.layers: list[Any] = []

    def state(self) -> State:
        """All rows' state, in new array objects: a model may assign into those that it is given."""
        return [copy.copy(array) for layer in self.layers for array in layer.cache]

    def restore(self, state: State) -> None:
        remaining = iter(state)
        for layer in self.layers:
            layer.cache = [copy.copy(next(remaining)) for _ in layer.cache]

    def row(self, row: int) -> State:
        """Views of one row's state."""
        return rows_of(self.state(), slice(row, row + 1))

    def snapshot(self, row: int) -> State:
        return copied(self.row(row))
