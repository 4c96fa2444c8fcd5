"""The batched attention cache.

Keys and values are [rows, heads, slots, width]. Each row starts at slot 0 and is in time order;
the slots after its end hold junk, which the mask hides. Row lengths are Python integers, so no
counter lives in the lazy graph. A sliding window is the same cache: when its buffer is full it
drops the tokens that have left the window, where full attention would grow.
"""

from collections.abc import Sequence
from typing import Self

import mlx.core as mx

# Buffers grow by this many slots, so that most steps write in place.
GROWTH = 256


class Layout:
    """Where the rows' tokens sit during a step. All layers with the same window share one."""

    def __init__(self, window: int | None) -> None:
        self.window = window
        self.held = [0]
        self.capacity = 0
        self.offset: int | mx.array = 0
        # Runs of the step's tokens, as (start, end), that also attend forwards among themselves.
        self.blocks: Sequence[tuple[int, int]] = ()

    def needed(self, row: int) -> int:
        """How many of a row's last tokens the next one can see."""
        return self.held[row] if self.window is None else min(self.held[row], self.window - 1)

    def plan(self, count: int, offset: int | mx.array) -> None:
        shortest, longest = min(self.held), max(self.held)
        self.offset = offset
        self.aligned = shortest == longest
        self.first = 0 if self.window is None else max(0, shortest - self.window + 1)
        self.end = longest + count
        if not self.aligned:
            self.slots = mx.array(self.held).reshape(-1, 1, 1, 1) + mx.arange(count)[:, None]

    def write(self, buffer: mx.array | None, new: mx.array) -> mx.array:
        rows, heads, count, width = new.shape
        if buffer is None:
            buffer = mx.zeros((rows, heads, self.capacity, width), new.dtype)
        if not self.aligned:
            return mx.put_along_axis(buffer, self.slots, new, axis=2)
        buffer[:, :, self.end - count : self.end] = new
        return buffer

    def mask(self, count: int, as_array: bool, window: int | None) -> mx.array | str | None:
        window = min((size for size in (window, self.window) if size), default=self.end)
        windowed = self.end - self.first > window
        if self.aligned and not windowed and not self.blocks:
            if count == 1:
                return None
            if not as_array:
                return "causal"
        queries = mx.arange(self.end - count, self.end)[:, None] if self.aligned else self.slots
        keys = mx.arange(self.first, self.end)
        horizon = queries
        for start, end in self.blocks:
            inside = (queries >= self.held[0] + start) & (queries < self.held[0] + end)
            horizon = mx.where(inside, self.held[0] + end - 1, horizon)
        return (keys <= horizon) & (keys > queries - window) if windowed else keys <= horizon


class AttentionCache:
    """One layer, as a model sees it. Models branch on `bits` and `left_padding`: add neither."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.keys: mx.array | None = None
        self.values: mx.array | None = None

    @property
    def offset(self) -> int | mx.array:
        return self._layout.offset

    def make_mask(
        self, count: int, return_array: bool = False, window_size: int | None = None
    ) -> mx.array | str | None:
        return self._layout.mask(count, return_array, window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self.keys = self._layout.write(self.keys, keys)
        self.values = self._layout.write(self.values, values)
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        assert self.keys is not None and self.values is not None
        visible = slice(self._layout.first, self._layout.end)
        return self.keys[:, :, visible], self.values[:, :, visible]


class AttentionLayers:
    """The layers that share a window, moved and copied together."""

    def __init__(self, window: int | None) -> None:
        self.layout = Layout(window)
        self._layers: list[AttentionCache] = []

    def add_layer(self) -> AttentionCache:
        self._layers.append(AttentionCache(self.layout))
        return self._layers[-1]

    def buffers(self) -> list[mx.array | None]:
        """None stands for a layer that is not written yet, or that borrows another's keys."""
        return [buffer for layer in self._layers for buffer in (layer.keys, layer.values)]

    def begin(self, count: int, offset: int | mx.array, blocks: list[tuple[int, int]]) -> None:
        if max(self.layout.held) + count > self.layout.capacity:
            self.gather([(self, range(len(self.layout.held)))], room=count)
        self.layout.plan(count, offset)
        self.layout.blocks = blocks

    def advance(self, count: int) -> None:
        self.layout.held = [held + count for held in self.layout.held]

    def gather(self, sources: Sequence[tuple[Self, Sequence[int]]], room: int = 1) -> None:
        """Become these rows of these sources, with room for more tokens."""
        held = [source.layout.needed(row) for source, rows in sources for row in rows]
        # A full window would otherwise be laid out again at every step.
        slack = 0 if self.layout.window is None else GROWTH // 2
        capacity = -(-(max(held) + room + slack) // GROWTH) * GROWTH
        parts = [source._take(rows, capacity) for source, rows in sources]
        self._install([join(each, axis=0) for each in zip(*parts, strict=True)], held, capacity)

    def read(self, row: int, start: int, end: int) -> list[mx.array | None]:
        """A copy of some slots. A mere slice would keep the whole batch's buffer alive."""
        return [
            None if buffer is None else mx.contiguous(buffer[row : row + 1, :, start:end])
            for buffer in self.buffers()
        ]

    def snapshot(self, row: int) -> list[mx.array | None]:
        end = self.layout.held[row]
        return self.read(row, end - self.layout.needed(row), end)

    def restore(self, saved: list[mx.array | None]) -> None:
        """The buffers are exactly full, so the next step moves them before it writes."""
        count = next((buffer.shape[2] for buffer in saved if buffer is not None), 0)
        self._install(saved, [count], count)

    def _take(self, rows: Sequence[int], capacity: int) -> list[mx.array | None]:
        layout = self.layout
        starts = mx.array([layout.held[row] - layout.needed(row) for row in rows])
        slots = mx.minimum(starts[:, None, None] + mx.arange(capacity), layout.capacity - 1)
        picked = mx.array(list(rows))[:, None, None]
        return [
            None if buffer is None else buffer[picked, mx.arange(buffer.shape[1])[:, None], slots]
            for buffer in self.buffers()
        ]

    def _install(self, buffers: list[mx.array | None], held: list[int], capacity: int) -> None:
        for layer, keys, values in zip(self._layers, buffers[::2], buffers[1::2], strict=True):
            layer.keys, layer.values = keys, values
        self.layout.held, self.layout.capacity = held, capacity


def join(parts: Sequence[mx.array | None], axis: int) -> mx.array | None:
    arrays = [part for part in parts if part is not None]
    return mx.concatenate(arrays, axis=axis) if arrays else None
