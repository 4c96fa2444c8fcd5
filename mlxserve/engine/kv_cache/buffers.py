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
        if max(self.layout.lengths) + count > self.layout.capacity:
            self._reallocate(self._current_rows(), count)

    def shrink(self, count: int) -> None:
        """Keep little more than a window, and room for this many more tokens."""
        window = self.layout.window
        if window and self.layout.capacity > capacity_for(window + count, window) + CACHE_GROWTH:
            self._reallocate(self._current_rows(), count)

    def advance(self, counts: list[int]) -> None:
        """Count tokens as written. Negative counts take rejected draft tokens back."""
        pairs = zip(self.layout.lengths, counts, strict=True)
        self.layout.lengths = [length + count for length, count in pairs]

    def gather(self, rows: Sequence[tuple[Self, int]]) -> None:
        """Hold exactly these rows, each given as its old buffers and its row among those.

        If the buffers are about the right size, only the rows that change places are copied.
        """
        layout = self.layout
        moving = {row: origin for row, origin in enumerate(rows) if origin != (self, row)}
        if not moving and len(rows) == len(layout.lengths):
            return
        longest = max(source.layout.num_visible(row) for source, row in rows)
        rows_fit = layout.num_rows / 2 < len(rows) <= layout.num_rows
        slots_fit = longest < layout.capacity <= 2 * (longest + CACHE_GROWTH)
        if not (rows_fit and slots_fit):
            self._reallocate(rows, 1)
            return
        copies = {row: source.snapshot(old_row) for row, (source, old_row) in moving.items()}
        # A buffer is written in place only once nothing else is still reading it.
        mx.eval(list(copies.values()))
        lengths = []
        for row, (source, old_row) in enumerate(rows):
            if row in moving:
                lengths.append(source.layout.num_visible(old_row))
            else:
                lengths.append(layout.lengths[row])
        layout.lengths = lengths
        for row, arrays in copies.items():
            for buffer, array in zip(self.arrays, arrays, strict=True):
                if buffer is not None and array is not None:
                    buffer[row : row + 1, :, : array.shape[2]] = array
                    # The row that was here may have left NaN, which no mask hides.
                    buffer[row : row + 1, :, array.shape[2] :] = 0

    def row(self, row: int) -> Arrays:
        """Views of all of a row's slots."""
        return [None if array is None else array[row : row + 1] for array in self.arrays]

    def snapshot(self, row: int, back: int = 0) -> Arrays:
        """A copy of what a row's next token can see, as it was this many tokens ago.

        It can go back only within the last pass: older tokens may have left the window.
        """
        end = self.layout.lengths[row] - back
        start = 0
        if self.layout.window is not None:
            start = max(end - self.layout.window + 1, 0)
        return copied(sliced(self.row(row), start, end))

    def install(self, arrays: Arrays, length: int) -> None:
        """Hold one row of this many tokens, in these arrays. They are not copied."""
        self.arrays = arrays
        self.layout.lengths = [length]
        self.layout.num_rows = 1
        self.layout.capacity = next((a.shape[2] for a in arrays if a is not None), length)

    def _current_rows(self) -> list[tuple[Self, int]]:
        return [(self, row) for row in range(len(self.layout.lengths))]

    @changes_caches()
    def _reallocate(self, rows: Sequence[tuple[Self, int]], room: int) -> None:
        """Copy these rows into new buffers, with room for this many more tokens in each."""
        lengths = [source.layout.num_visible(row) for source, row in rows]
        ends = [source.layout.lengths[row] for source, row in rows]
        capacity = capacity_for(max(lengths) + room, self.layout.window)
        num_rows = len(rows) + len(rows) // 4

        def build(index: int, old: mx.array) -> mx.array:
            new = mx.zeros((num_rows, old.shape[1], capacity, old.shape[3]), old.dtype)
            for place, (source, row) in enumerate(rows):
                length, end = lengths[place], ends[place]
                origin = old if source is self else source.arrays[index]
                assert origin is not None
                new[place : place + 1, :, :length] = origin[row : row + 1, :, end - length : end]
            return new

        if any(source is self for source, _ in rows):
            # This list is emptied as the copy proceeds, which frees the old buffers.
            old_arrays = self.arrays
        else:
            first_source, _ = rows[0]
            old_arrays = list(first_source.arrays)
        num_tokens = max(lengths)
        if self.layout.window and list(rows) == self._current_rows():
            # A window that only drops its old tokens stays lazy, and moves when a pass reaches it.
            num_tokens = 0
        self.arrays = convert_in_turn(old_arrays, build, num_tokens)
        self.layout.lengths = lengths
        self.layout.num_rows = num_rows
        self.layout.capacity = capacity


def sliced(arrays: Arrays, start: int, end: int) -> Arrays:
    """Views of some slots."""
    return [None if array is None else array[:, :, start:end] for array in arrays]


def copied(arrays: Arrays) -> Arrays:
    """Copies of views, which would otherwise keep their whole buffers alive."""
    return [None if array is None else mx.contiguous(array) for array in arrays]
