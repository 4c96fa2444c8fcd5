"""Where tokens sit in a group's KV buffers, and the index arrays and masks that follow."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.models.packing import Block

# Runs of a row's tokens in a pass, as (start, end), that also attend forwards among themselves.
Bidirectional = Sequence[tuple[int, int]]


class Mask(NamedTuple):
    """Which keys each query sees. With no array it is causal, which MLX does without one."""

    array: mx.array | None = None
    # A causal query sees only this many keys, its own included.
    window: int | None = None


class Layout:
    """The rows of one group of KV buffers. All layers with the same window share it.

    Buffers are [rows, heads, slots, width]. Each row starts at slot 0 and is in time order; the
    slots after its end hold stale data, which the mask hides. Lengths are Python integers, so no
    counter lives in the lazy graph.
    """

    def __init__(self, window: int | None) -> None:
        self.window = window
        # How many slots each row in use has filled.
        self.lengths = [0]
        # The size of the buffers, spare rows and slots included.
        self.num_rows = 1
        self.capacity = 0

    def num_visible(self, row: int) -> int:
        """How many of a row's last tokens the next one can see."""
        if self.window is None:
            return self.lengths[row]
        return min(self.lengths[row], self.window - 1)


class BlockLayout:
    """Where one block of a pass writes and reads. Its indexes and masks serve all layers."""

    def __init__(self, layout: Layout, block: Block, bidirectional: Bidirectional = ()) -> None:
        self.block = block
        self._layout = layout
        self._bidirectional = bidirectional
        self._lengths = layout.lengths[block.rows]
        shortest, longest = min(self._lengths), max(self._lengths)
        self._is_aligned = shortest == longest
        # The slots that some query can see.
        self._first = 0
        if layout.window:
            self._first = max(0, shortest - layout.window + 1)
        self._end = longest + block.width
        self._indexes: dict[int, tuple[mx.array, ...]] = {}
        self._mask_arrays: dict[int | None, mx.array] = {}

    def write(self, buffer: mx.array | None, new: mx.array) -> mx.array:
        """Append the block's keys or values, in place."""
        _, heads, count, width = new.shape
        if buffer is None:
            buffer = mx.zeros(
                (self._layout.num_rows, heads, self._layout.capacity, width), new.dtype
            )
        if self._is_aligned:
            buffer[self.block.rows, :, self._end - count : self._end] = new
            return buffer
        if heads not in self._indexes:
            grids = _row_and_head_indexes(self.block.first_row, self.block.num_rows, heads, count)
            self._indexes[heads] = (*grids, mx.array(self._slots().repeat(heads, axis=1)))
        buffer[self._indexes[heads]] = new
        return buffer

    def visible(self, buffer: mx.array | None) -> mx.array:
        """The slots that some query of the block can see."""
        assert buffer is not None
        return buffer[self.block.rows, :, self._first : self._end]

    def mask(self, window: int | None) -> Mask:
        """The mask over the visible slots. A layer may ask for a narrower window."""
        window = min(filter(None, [window, self._layout.window]), default=None)
        if window is not None and self._end - self._first <= window:
            window = None
        if self._is_aligned and not self._bidirectional:
            return Mask(window=window)
        return Mask(self._mask_array(window))

    def library_mask(self, as_array: bool, window: int | None) -> mx.array | str | None:
        """The same, in the forms that the libraries' own caches give."""
        mask = self.mask(window)
        if mask.array is not None:
            return mask.array
        if mask.window is None and self.block.width == 1:
            return None
        if mask.window is None and not as_array:
            return "causal"
        return self._mask_array(mask.window)

    def _mask_array(self, window: int | None) -> mx.array:
        if window in self._mask_arrays:
            return self._mask_arrays[window]
        queries = self._slots()[..., None]
        if self._is_aligned:
            queries = queries[0, 0]
        last_seen = queries.copy()
        for start, end in self._bidirectional:
            last_seen[..., start:end, :] = queries[..., end - 1 : end, :]
        keys = mx.arange(self._first, self._end)
        array = keys <= mx.array(last_seen)
        if window is not None:
            array &= keys > mx.array(queries - window)
        self._mask_arrays[window] = array
        return array

    def _slots(self) -> NDArray[np.int32]:
        """[rows, 1, tokens]: the slot that each of the block's tokens goes to."""
        return np.add.outer(self._lengths, np.arange(self.block.width)).astype(np.int32)[:, None]


@functools.lru_cache(maxsize=128)
def _row_and_head_indexes(first: int, rows: int, heads: int, count: int) -> tuple[mx.array, ...]:
    """Both as [rows, heads, count]: a smaller index would be broadcast again in every layer."""
    row_grid, head_grid, _ = np.indices((rows, heads, count), np.int32)
    return mx.array(row_grid + first), mx.array(head_grid)
