"""The batched attention cache.

Keys and values are [rows, heads, slots, width]. Each row starts at slot 0 and is in time order;
the slots after its end hold junk, which the mask hides. Row lengths are Python integers, so no
counter lives in the lazy graph. A sliding window is the same cache: when its buffer is full it
drops the tokens that have left the window, where full attention would grow.

A buffer may have spare rows after those in use. So a row that joins or leaves costs the copy of one
row, and taking drafts back costs a subtraction.
"""

from collections.abc import Callable, Sequence
from typing import Self

import mlx.core as mx

# Buffers grow by this many slots, so that most steps write in place.
GROWTH = 256


class Layout:
    """Where the rows' tokens sit during a step. All layers with the same window share one."""

    def __init__(self, window: int | None) -> None:
        self.window = window
        self.held = [0]
        self.seats = 1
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
            self._rows = mx.arange(len(self.held)).reshape(-1, 1, 1)
            self._places = self.slots.reshape(-1, 1, count)

    def write(self, buffer: mx.array | None, new: mx.array) -> mx.array:
        rows, heads, count, width = new.shape
        if buffer is None:
            buffer = mx.zeros((self.seats, heads, self.capacity, width), new.dtype)
        if self.aligned:
            buffer[:rows, :, self.end - count : self.end] = new
        else:
            buffer[self._rows, mx.arange(heads)[:, None], self._places] = new
        return buffer

    def visible(self, buffer: mx.array | None) -> mx.array:
        assert buffer is not None
        return buffer[: len(self.held), :, self.first : self.end]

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


class BatchKVCache:
    """One layer, as a model sees it. Models branch on `bits` and `left_padding`: add neither."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.keys: mx.array | None = None
        self.values: mx.array | None = None

    @property
    def offset(self) -> int | mx.array:
        return self._layout.offset

    @property
    def buffers(self) -> list[mx.array | None]:
        return [self.keys, self.values]

    @buffers.setter
    def buffers(self, arrays: list[mx.array | None]) -> None:
        self.keys, self.values = arrays

    def make_mask(
        self, count: int, return_array: bool = False, window_size: int | None = None
    ) -> mx.array | str | None:
        return self._layout.mask(count, return_array, window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self.keys = self._layout.write(self.keys, keys)
        self.values = self._layout.write(self.values, values)
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        return self._layout.visible(self.keys), self._layout.visible(self.values)


class AttentionLayers:
    """The layers that share a window, moved and copied together."""

    def __init__(
        self, window: int | None, kind: Callable[[Layout], BatchKVCache] = BatchKVCache
    ) -> None:
        self.layout = Layout(window)
        self._kind = kind
        self._layers: list[BatchKVCache] = []

    def add_layer(self) -> BatchKVCache:
        self._layers.append(self._kind(self.layout))
        return self._layers[-1]

    def buffers(self) -> list[mx.array | None]:
        """None stands for a layer that is not written yet, or that borrows another's keys."""
        return [buffer for layer in self._layers for buffer in layer.buffers]

    def reserve(self, count: int) -> None:
        if max(self.layout.held) + count > self.layout.capacity:
            self._lay_out([(self, row) for row in range(len(self.layout.held))], count)

    def begin(self, count: int, offset: int | mx.array, blocks: list[tuple[int, int]]) -> None:
        self.reserve(count)
        self.layout.plan(count, offset)
        self.layout.blocks = blocks

    def advance(self, counts: list[int]) -> None:
        self.layout.held = [sum(pair) for pair in zip(self.layout.held, counts, strict=True)]

    def gather(self, seats: Sequence[tuple[Self, int]]) -> None:
        """Become these rows. If the buffers suit them, only those that change seats are copied."""
        layout = self.layout
        moving = {seat: pair for seat, pair in enumerate(seats) if pair != (self, seat)}
        longest = max(source.layout.needed(row) for source, row in seats)
        suits = layout.seats / 2 < len(seats) <= layout.seats
        if not suits or not longest < layout.capacity <= 2 * (longest + GROWTH):
            self._lay_out(seats, 1)
            return
        copies = {seat: source.snapshot(row) for seat, (source, row) in moving.items()}
        # A buffer is written in place only once nothing else is still reading it.
        mx.eval(list(copies.values()))
        layout.held = [
            source.layout.needed(row) if seat in moving else layout.held[seat]
            for seat, (source, row) in enumerate(seats)
        ]
        for seat, arrays in copies.items():
            _put(self.buffers(), seat, arrays)

    def read(self, row: int, start: int, end: int) -> list[mx.array | None]:
        """A copy of some slots. A mere slice would keep the whole batch's buffer alive."""
        return [
            None if each is None else mx.contiguous(each) for each in self._view(row, start, end)
        ]

    def snapshot(self, row: int) -> list[mx.array | None]:
        return self.read(row, *self._needed(row))

    def restore(self, pieces: list[list[mx.array | None]]) -> None:
        """Become one row, of these pieces in their order. It is copied once, with room to spare."""
        columns = [
            [each for each in column if each is not None] for column in zip(*pieces, strict=True)
        ]
        count = next((sum(each.shape[2] for each in column) for column in columns if column), 0)
        capacity = self._capacity(count, 1)
        for column in filter(None, columns):
            _, heads, _, width = column[0].shape
            column.append(mx.zeros((1, heads, capacity - count, width), column[0].dtype))
        self._install([join(column, axis=2) for column in columns], [count], 1, capacity)

    def _capacity(self, held: int, room: int) -> int:
        # Or else a long row, or a full window, would be laid out again and again.
        slack = held // 8 if self.layout.window is None else GROWTH // 2
        return -(-(held + room + slack) // GROWTH) * GROWTH

    def _lay_out(self, seats: Sequence[tuple[Self, int]], room: int) -> None:
        held = [source.layout.needed(row) for source, row in seats]
        capacity = self._capacity(max(held), room)
        count = len(seats) + len(seats) // 4
        rows = [source._view(row, *source._needed(row)) for source, row in seats]
        buffers = [
            None
            if each is None
            else mx.zeros((count, each.shape[1], capacity, each.shape[3]), each.dtype)
            for each in rows[0]
        ]
        for seat, arrays in enumerate(rows):
            _put(buffers, seat, arrays)
        self._install(buffers, held, count, capacity)

    def _needed(self, row: int) -> tuple[int, int]:
        end = self.layout.held[row]
        return end - self.layout.needed(row), end

    def _view(self, row: int, start: int, end: int) -> list[mx.array | None]:
        buffers = self.buffers()
        return [None if each is None else each[row : row + 1, :, start:end] for each in buffers]

    def _install(
        self, buffers: list[mx.array | None], held: list[int], seats: int, capacity: int
    ) -> None:
        remaining = iter(buffers)
        for layer in self._layers:
            layer.buffers = [next(remaining) for _ in layer.buffers]
        self.layout.held, self.layout.seats, self.layout.capacity = held, seats, capacity


def _put(buffers: list[mx.array | None], seat: int, row: list[mx.array | None]) -> None:
    for buffer, array in zip(buffers, row, strict=True):
        if buffer is not None and array is not None:
            buffer[seat : seat + 1, :, : array.shape[2]] = array


def join(parts: Sequence[mx.array | None], axis: int) -> mx.array | None:
    arrays = [part for part in parts if part is not None]
    return mx.concatenate(arrays, axis=axis) if arrays else None
