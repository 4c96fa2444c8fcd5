"""The attention cache as a model's layers see it, and attention by group.

Rows of very unequal length are stored in separate groups, so that none is padded to another's
context. One pass can still serve them all: a layer then returns *handles* in the place of keys,
values and mask, the model passes those on to MLX's attention, and `attend` stands in for that
function. It attends group by group, while every matrix product of the model runs once. The same
handles let attention read a quantized cache as it is stored.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlxserve.engine.kv_cache.buffers import KVBuffers
from mlxserve.engine.kv_cache.layout import Mask
from mlxserve.engine.kv_cache.quantized import dequantize, quantize, quantized_attention
from mlxserve.models import seams
from mlxserve.models.kernels import AttentionShape


class AttentionLayers:
    """The layers that share a window, and their groups of rows, in the batch's order."""

    def __init__(self, window: int | None, bits: int | None = None) -> None:
        self.window, self.bits = window, bits
        self.groups = [KVBuffers(window)]
        # For the current pass: the position of each row's first token, and whether to give handles.
        self.offset: int | mx.array = 0
        self.gives_handles = False

    def add_layer(self) -> "BatchKVCache":
        arrays = self.groups[0].arrays
        first, count = len(arrays), 6 if self.bits else 2
        arrays += [None] * count
        return BatchKVCache(self, range(first, first + count))

    def split(self, array: mx.array) -> list[mx.array]:
        """An array with a line for each row of the batch, as one for each group."""
        if len(self.groups) == 1:
            return [array]
        sizes = [len(group.layout.held) for group in self.groups]
        return list(mx.split(array, list(itertools.accumulate(sizes[:-1]))))


@dataclass(frozen=True, eq=False)
class _Handle:
    """Stands for a layer's keys or values. A model that computes on it fails at once."""

    layer: "BatchKVCache"
    # Views of each group's buffers. Only the model holds them, so they die with the pass.
    stored: list[list[mx.array]]
    is_keys: bool


@dataclass(frozen=True)
class _MaskHandle:
    """Stands for a mask. It holds each group's own."""

    masks: list[Mask]


class BatchKVCache:
    """One layer's cache, with the interface of the libraries' `KVCache`.

    Models branch on the attributes `bits` and `left_padding`: add neither.
    """

    def __init__(self, layers: AttentionLayers, indexes: range) -> None:
        self._layers = layers
        # Of its own among a group's arrays: the keys' first, then the values'.
        self._indexes = indexes
        self._widths = (0, 0)

    @property
    def offset(self) -> int | mx.array:
        return self._layers.offset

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
    ) -> Mask | _MaskHandle:
        masks = [group.layout.mask(return_array, window_size) for group in self._layers.groups]
        return _MaskHandle(masks) if self._layers.gives_handles else masks[0]

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        self._widths = keys.shape[-1], values.shape[-1]
        layers, bits = self._layers, self._layers.bits
        if not (bits or layers.gives_handles):
            # The usual case, which runs in every layer of every step, skips the loops below.
            (group,), (key_index, value_index) = layers.groups, self._indexes
            layout, arrays = group.layout, group.arrays
            arrays[key_index] = layout.write(arrays[key_index], keys)
            arrays[value_index] = layout.write(arrays[value_index], values)
            return layout.visible(arrays[key_index]), layout.visible(arrays[value_index])
        parts = [*quantize(keys, bits), *quantize(values, bits)] if bits else [keys, values]
        for index, part in zip(self._indexes, parts, strict=True):
            for group, own in zip(layers.groups, layers.split(part), strict=True):
                group.arrays[index] = group.layout.write(group.arrays[index], own)
        return self.keys_and_values()

    def read(self, width: int) -> tuple[Any, Any]:
        """The keys and values, for a pass that writes none. `width` is that of a head."""
        self._widths = width, width
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Any, Any]:
        if self._layers.gives_handles:
            groups = list(map(self._visible, self._layers.groups))
            return _Handle(self, groups, is_keys=True), _Handle(self, groups, is_keys=False)
        (group,), bits = self._layers.groups, self._layers.bits
        stored = self._visible(group)
        if not bits:
            return stored[0], stored[1]
        key_width, value_width = self._widths
        return dequantize(stored[:3], bits, key_width), dequantize(stored[3:], bits, value_width)

    def attend(
        self,
        queries: mx.array,
        masks: list[Mask],
        groups: list[list[mx.array]],
        scale: float,
        sinks: mx.array | None,
    ) -> mx.array:
        """Attention over this layer's keys and values, group by group."""
        layers, outputs = self._layers, []
        for stored, own, mask in zip(groups, layers.split(queries), masks, strict=True):
            if layers.bits:
                output = quantized_attention(
                    own, stored[:3], stored[3:], layers.bits, self._widths[1], scale, mask, sinks
                )
            else:
                output = _attention(own, stored[0], stored[1], scale, mask, sinks)
            outputs.append(output)
        return mx.concatenate(outputs)

    def _visible(self, group: KVBuffers) -> list[mx.array]:
        return [group.layout.visible(group.arrays[index]) for index in self._indexes]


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


def _attention(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    scale: float,
    mask: Mask,
    sinks: mx.array | None,
) -> mx.array:
    """MLX's attention. With no fused kernel, it would read the keys again for each query head."""
    rows, heads, count, width = queries.shape
    shape = AttentionShape(heads, keys.shape[1], width, values.shape[3], queries.itemsize)
    if count > 1 or sinks is not None or shape.is_fused(1, mx.default_device() == mx.gpu):
        return seams.attention(queries, keys, values, scale=scale, mask=mask, sinks=sinks)
    # The heads that share keys stand in for the query tokens of one head.
    lines = queries.reshape(rows, shape.kv_heads, -1, width)
    return seams.attention(lines, keys, values, scale=scale, mask=mask).reshape(rows, heads, 1, -1)
