"""The attention cache as a model's layers see it, and attention by block.

The rows of a pass may lie in different buffers, and get different numbers of tokens. A layer then
returns *handles* in the place of keys, values and mask, the model passes those on to MLX's
attention, and `attend` stands in for that function. It attends block by block, while every matrix
product of the model runs once. The same handles let attention run in tiles, and read a quantized
cache as it is stored.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from mlxserve.engine.kv_cache.buffers import KVBuffers
from mlxserve.engine.kv_cache.layout import BlockLayout, Mask
from mlxserve.engine.kv_cache.quantized import dequantize, quantize, quantized_attention
from mlxserve.engine.kv_cache.tiles import tiled_attention
from mlxserve.models import seams
from mlxserve.models.kernels import MAX_DRAFT_QUERIES
from mlxserve.models.packing import Block, join_blocks


class StoredBlock(NamedTuple):
    """A block of a pass, and the buffers that its rows are in."""

    buffers: KVBuffers
    layout: BlockLayout


class AttentionPass(NamedTuple):
    """What the layers that share a window need to know of the pass that is being built."""

    blocks: list[StoredBlock]
    # The position of the first token in each line of the model's input.
    offset: int | mx.array
    gives_handles: bool
    max_score_bytes: int


NO_PASS = AttentionPass([], 0, False, 0)


class AttentionLayers:
    """The layers that share a window, and their groups of rows, in the batch's order."""

    def __init__(self, window: int | None, bits: int | None = None) -> None:
        self.window = window
        self.bits = bits
        # Keys and values are one array each, or three if they are quantized.
        self.arrays_per_layer = 6 if bits else 2
        self.groups = [KVBuffers(window)]
        # It has no blocks between passes.
        self.current = NO_PASS

    def add_layer(self) -> "BatchKVCache":
        arrays = self.groups[0].arrays
        first = len(arrays)
        arrays += [None] * self.arrays_per_layer
        return BatchKVCache(self, range(first, len(arrays)))


@dataclass(frozen=True, eq=False)
class _Handle:
    """Stands for a layer's keys or values. A model that computes on it fails at once."""

    layer: "BatchKVCache"
    # Views of each block's buffers. Only the model holds them, so they die with the pass.
    stored: list[list[mx.array]]
    is_keys: bool


@dataclass(frozen=True)
class _MaskHandle:
    """Stands for a mask. It holds each block's own."""

    masks: list[Mask]


class BatchKVCache:
    """One layer's cache, with the interface of the libraries' `KVCache`.

    Models branch on the attributes `bits` and `left_padding`: add neither.
    """

    def __init__(self, layers: AttentionLayers, indexes: range) -> None:
        self._layers = layers
        # This layer's places among a group's arrays: the keys' first, then the values'.
        self._indexes = indexes
        # The head dimensions of its keys and its values, before any padding for quantization.
        self._head_dims = (0, 0)

    @property
    def offset(self) -> int | mx.array:
        return self._layers.current.offset

    @property
    def has_window(self) -> bool:
        return self._layers.window is not None

    # A pipelined model ties its `send` to these, so that evaluating the cache sends too.
    @property
    def keys(self) -> mx.array | None:
        return self._layers.groups[0].arrays[self._indexes[0]]

    @keys.setter
    def keys(self, array: mx.array) -> None:
        self._layers.groups[0].arrays[self._indexes[0]] = array

    @property
    def values(self) -> mx.array | None:
        return self._layers.groups[0].arrays[self._indexes[len(self._indexes) // 2]]

    def make_mask(
        self, count: int, return_array: bool = False, window_size: int | None = None
    ) -> Any:
        current = self._layers.current
        if current.gives_handles:
            return _MaskHandle([layout.mask(window_size) for _, layout in current.blocks])
        return current.blocks[0].layout.library_mask(return_array, window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        self._head_dims = keys.shape[-1], values.shape[-1]
        current, bits = self._layers.current, self._layers.bits
        if not (bits or current.gives_handles):
            # The usual case, which runs in every layer of every step, skips the loops below.
            buffers, layout = current.blocks[0]
            arrays = buffers.arrays
            key_index, value_index = self._indexes
            arrays[key_index] = layout.write(arrays[key_index], keys)
            arrays[value_index] = layout.write(arrays[value_index], values)
            return layout.visible(arrays[key_index]), layout.visible(arrays[value_index])
        new_arrays = [keys, values]
        if bits:
            new_arrays = [*quantize(keys, bits), *quantize(values, bits)]
        for index, new in zip(self._indexes, new_arrays, strict=True):
            for buffers, layout in current.blocks:
                part = _take(layout.block, new)
                buffers.arrays[index] = layout.write(buffers.arrays[index], part)
        return self.keys_and_values()

    def read(self, width: int) -> tuple[Any, Any]:
        """The keys and values, for a pass that writes none. `width` is that of a head."""
        self._head_dims = width, width
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Any, Any]:
        current = self._layers.current
        stored = []
        for buffers, layout in current.blocks:
            stored.append([layout.visible(buffers.arrays[index]) for index in self._indexes])
        if current.gives_handles:
            return _Handle(self, stored, is_keys=True), _Handle(self, stored, is_keys=False)
        return self._dequantized(stored[0])

    def attend(
        self,
        queries: mx.array,
        masks: list[Mask],
        stored: list[list[mx.array]],
        scale: float,
        sinks: mx.array | None,
    ) -> mx.array:
        """Attention over this layer's keys and values, block by block."""
        current, bits = self._layers.current, self._layers.bits
        outputs = []
        for (_, layout), arrays, mask in zip(current.blocks, stored, masks, strict=True):
            part = _take(layout.block, queries)
            if bits and layout.block.width <= MAX_DRAFT_QUERIES:
                keys, values, width = arrays[:3], arrays[3:], self._head_dims[1]
                output = quantized_attention(part, keys, values, bits, width, scale, mask, sinks)
            else:
                # A prefill dequantizes the cache a layer at a time, for the fused kernel.
                full_keys, full_values = self._dequantized(arrays)
                output = tiled_attention(
                    part, full_keys, full_values, scale, mask, sinks, current.max_score_bytes
                )
            outputs.append(output)
        return _join(outputs, queries)

    def _dequantized(self, arrays: list[mx.array]) -> tuple[mx.array, mx.array]:
        bits = self._layers.bits
        if not bits:
            return arrays[0], arrays[1]
        key_width, value_width = self._head_dims
        return dequantize(arrays[:3], bits, key_width), dequantize(arrays[3:], bits, value_width)


def attend(
    queries: mx.array,
    keys: Any,
    values: Any,
    *,
    scale: float,
    mask: Any = None,
    sinks: mx.array | None = None,
) -> mx.array:
    """MLX's attention, for a pass whose caches give handles."""
    if not isinstance(keys, _Handle):
        return seams.attention(queries, keys, values, scale=scale, mask=mask, sinks=sinks)
    paired = isinstance(values, _Handle) and values.stored is keys.stored
    if not (paired and keys.is_keys and not values.is_keys and isinstance(mask, _MaskHandle)):
        raise ValueError("its attention does not take the cache's own values and mask")
    return keys.layer.attend(queries, mask.masks, keys.stored, scale, sinks)


# Attention's arrays are [rows, heads, tokens, width]. The heads are moved out of the way only where
# the pass is packed, so that a plain step's graph gains nothing.


def _take(block: Block, array: mx.array) -> mx.array:
    if array.shape[2] == block.width:
        first = block.first_token // block.width
        return array[first : first + block.num_rows]
    return block.take(array.swapaxes(1, 2)).swapaxes(1, 2)


def _join(outputs: list[mx.array], queries: mx.array) -> mx.array:
    num_lines, _, width, _ = queries.shape
    if all(output.shape[2] == width for output in outputs):
        return mx.concatenate(outputs)
    by_token = [output.swapaxes(1, 2) for output in outputs]
    return join_blocks(by_token, (num_lines, width)).swapaxes(1, 2)
