"""The KV buffers of one group of rows: growing them, moving rows between them, and reading them."""

from collections.abc import Sequence
from typing import Self

import mlx.core as mx

from mlxserve.engine.kv_cache.damage import changes_caches
from mlxserve.engine.kv_cache.layout import Layout
from mlxserve.hub.checkpoint.footprint import CACHE_GROWTH, capacity_for
from mlxserve.models.arrays import convert_in_turn

# An array for each layer's keys and for its values, or three for each if they are quantized.
# None stands for a layer that is not written yet, or that borrows another's keys.
Arrays = list[mx.array | None]


class KVBuffers:
    """The keys and values of some rows of similar length, in all layers that share a window.

    A sliding window is stored like full attention: when its buffer is full it drops the tokens that
    have left the window, where full attention would grow. There may be spare rows after those in
    use, so a row that joins or leaves costs the copy of one row.
    """

    def __init__(self, window: int | None) -> None:
        self.layout = Layout(window)
        self.arrays: Arrays = []

    def reserve(self, count: int) -> None:
        """Make room for this many more tokens in each row."""
        if max(self.layout.held) + count > self.layout.capacity:
            self._reallocate(self._own_rows(), count)

    def shrink(self, count: int) -> None:
        """Keep little more than a window, and room for this many more tokens."""
        window = self.layout.window
        if window and self.layout.capacity > capacity_for(window + count, window) + CACHE_GROWTH:
            self._reallocate(self._own_rows(), count)

    def advance(self, counts: list[int]) -> None:
        """Count tokens as written. Negative counts take rejected draft tokens back."""
        self.layout.held = [sum(pair) for pair in zip(self.layout.held, counts, strict=True)]

    def gather(self, rows: Sequence[tuple[Self, int]]) -> None:
        """Become these rows. If the buffers suit them, only those that change places are copied."""
        layout = self.layout
        moving = {row: origin for row, origin in enumerate(rows) if origin != (self, row)}
        if not moving and len(rows) == len(layout.held):
            return
        longest = max(source.layout.needed(row) for source, row in rows)
        suits = layout.rows / 2 < len(rows) <= layout.rows
        if not suits or not longest < layout.capacity <= 2 * (longest + CACHE_GROWTH):
            self._reallocate(rows, 1)
            return
        copies = {row: source.snapshot(old_row) for row, (source, old_row) in moving.items()}
        # A buffer is written in place only once nothing else is still reading it.
        mx.eval(list(copies.values()))
        layout.held = [
            source.layout.needed(old_row) if row in moving else layout.held[row]
            for row, (source, old_row) in enumerate(rows)
        ]
        for row, arrays in copies.items():
            for buffer, array in zip(self.arrays, arrays, strict=True):
                if buffer is not None and array is not None:
                    buffer[row : row + 1, :, : array.shape[2]] = array
                    # The row before may have left NaN, which no mask hides.
                    buffer[row : row + 1, :, array.shape[2] :] = 0

    def row(self, row: int) -> Arrays:
        """Views of all of a row's slots."""
        return [None if array is None else array[row : row + 1] for array in self.arrays]

    def snapshot(self, row: int, back: int = 0) -> Arrays:
        """A copy of what a row's next token can see, as it was this many tokens ago.

        It can go back only within the last pass: older tokens may have left the window.
        """
        end = self.layout.held[row] - back
        start = 0 if self.layout.window is None else max(end - self.layout.window + 1, 0)
        return copied(sliced(self.row(row), start, end))

    def install(self, arrays: Arrays, length: int) -> None:
        """Become one row of this many tokens, in these very arrays."""
        self.arrays, self.layout.held, self.layout.rows = arrays, [length], 1
        self.layout.capacity = next((a.shape[2] for a in arrays if a is not None), length)

    def _own_rows(self) -> list[tuple[Self, int]]:
        return [(self, row) for row in range(len(self.layout.held))]

    @changes_caches()
    def _reallocate(self, rows: Sequence[tuple[Self, int]], room: int) -> None:
        held = [source.layout.needed(row) for source, row in rows]
        ends = [source.layout.held[row] for source, row in rows]
        capacity = capacity_for(max(held) + room, self.layout.window)
        count = len(rows) + len(rows) // 4
        own = any(source is self for source, _ in rows)

        def build(index: int, old: mx.array) -> mx.array:
            new = mx.zeros((count, old.shape[1], capacity, old.shape[3]), old.dtype)
            for place, ((source, row), length, end) in enumerate(
                zip(rows, held, ends, strict=True)
            ):
                origin = old if source is self else source.arrays[index]
                assert origin is not None
                new[place : place + 1, :, :length] = origin[row : row + 1, :, end - length : end]
            return new

        olds = self.arrays if own else list(rows[0][0].arrays)
        # A window that only drops its old tokens stays lazy, and moves when the pass reaches it.
        is_lazy = self.layout.window and list(rows) == self._own_rows()
        self.arrays = convert_in_turn(olds, build, 0 if is_lazy else max(held))
        self.layout.held, self.layout.rows, self.layout.capacity = held, count, capacity


def sliced(arrays: Arrays, start: int, end: int) -> Arrays:
    """Views of some slots."""
    return [None if array is None else array[:, :, start:end] for array in arrays]


def copied(arrays: Arrays) -> Arrays:
    """Copies of views, which would otherwise keep their whole buffers alive."""
    return [None if array is None else mx.contiguous(array) for array in arrays]
