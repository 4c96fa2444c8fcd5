"""Where a group's tokens sit in its KV buffers, and the index arrays and masks that follow."""

import functools
from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

Mask = mx.array | str | None


class Layout:
    """The rows of one group of KV buffers. All layers with the same window share it.

    Buffers are [rows, heads, slots, width]. Each row starts at slot 0 and is in time order; the
    slots after its end hold junk, which the mask hides. Lengths are Python integers, so no counter
    lives in the lazy graph. Index arrays and masks are built once a pass, not once a layer.
    """

    def __init__(self, window: int | None) -> None:
        self.window = window
        # How many slots each row in use has filled.
        self.held = [0]
        # The size of the buffers, spare rows and slots included.
        self.rows = 1
        self.capacity = 0
        # Runs of the pass's tokens, as (start, end), that also attend forwards among themselves.
        self.blocks: Sequence[tuple[int, int]] = ()

    def needed(self, row: int) -> int:
        """How many of a row's last tokens the next one can see."""
        return self.held[row] if self.window is None else min(self.held[row], self.window - 1)

    def plan(self, count: int) -> None:
        """Prepare for a pass that appends this many tokens to each row."""
        shortest, longest = min(self.held), max(self.held)
        self._count, self._aligned = count, shortest == longest
        self._first = 0 if self.window is None else max(0, shortest - self.window + 1)
        self._end = longest + count
        self._indexes: dict[int, tuple[mx.array, ...]] = {}
        self._masks: dict[tuple[bool, int | None], Mask] = {}

    def write(self, buffer: mx.array | None, new: mx.array) -> mx.array:
        """Append the pass's keys or values, in place."""
        rows, heads, count, width = new.shape
        if buffer is None:
            buffer = mx.zeros((self.rows, heads, self.capacity, width), new.dtype)
        if self._aligned:
            buffer[:rows, :, self._end - count : self._end] = new
            return buffer
        if heads not in self._indexes:
            slots = mx.array(self._slots().repeat(heads, axis=1))
            self._indexes[heads] = (*_row_and_head_indexes(rows, heads, count), slots)
        buffer[self._indexes[heads]] = new
        return buffer

    def visible(self, buffer: mx.array | None) -> mx.array:
        """The slots that some query of the pass can see."""
        assert buffer is not None
        return buffer[: len(self.held), :, self._first : self._end]

    def mask(self, as_array: bool, window: int | None) -> Mask:
        """The mask over the visible slots, as MLX's attention takes it."""
        if (as_array, window) not in self._masks:
            self._masks[as_array, window] = self._build_mask(as_array, window)
        return self._masks[as_array, window]

    def _build_mask(self, as_array: bool, window: int | None) -> Mask:
        window = min((size for size in (window, self.window) if size), default=self._end)
        windowed = self._end - self._first > window
        if self._aligned and not windowed and not self.blocks:
            if self._count == 1:
                return None
            if not as_array:
                return "causal"
        queries = self._slots()[0, 0, :, None] if self._aligned else self._slots()[..., None]
        horizon = queries.copy()
        for start, end in self.blocks:
            horizon[..., start:end, :] = queries[..., end - 1 : end, :]
        keys = mx.arange(self._first, self._end)
        causal = keys <= mx.array(horizon)
        return causal & (keys > mx.array(queries - window)) if windowed else causal

    def _slots(self) -> NDArray[np.int32]:
        """[rows, 1, count]: the slot that each of the pass's tokens goes to."""
        return np.add.outer(self.held, np.arange(self._count)).astype(np.int32)[:, None]


@functools.lru_cache(maxsize=32)
def _row_and_head_indexes(rows: int, heads: int, count: int) -> tuple[mx.array, ...]:
    """Both as [rows, heads, count]: a smaller index would be broadcast again in every layer."""
    return tuple(mx.array(grid) for grid in np.indices((rows, heads, count), np.int32)[:2])
