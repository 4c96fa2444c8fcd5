"""An attention layer that stores its keys and values in 8 or 4 bits.

They are widened again for each step, one layer at a time. That saves memory and not time, but every
family's own attention works on it unchanged.
"""

import mlx.core as mx

from mlxserve.worker.generate.kv_cache.attention import BatchKVCache, Layout

_GROUP = 32


class QuantizedKVCache(BatchKVCache):
    def __init__(self, layout: Layout, precision: int) -> None:
        super().__init__(layout)
        self._precision = precision
        # The keys' scales and biases, then the values'.
        self._scales: list[mx.array | None] = [None] * 4
        self._widths = (0, 0)

    @property
    def buffers(self) -> list[mx.array | None]:
        return [self.keys, *self._scales[:2], self.values, *self._scales[2:]]

    @buffers.setter
    def buffers(self, arrays: list[mx.array | None]) -> None:
        self.keys, self.values = arrays[::3]
        self._scales = [*arrays[1:3], *arrays[4:]]

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self._widths = keys.shape[-1], values.shape[-1]
        new = [*self._pack(keys), *self._pack(values)]
        self.buffers = list(map(self._layout.write, self.buffers, new))
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        stored = list(map(self._layout.visible, self.buffers))
        return self._unpack(stored[:3], self._widths[0]), self._unpack(stored[3:], self._widths[1])

    def _pack(self, array: mx.array) -> list[mx.array]:
        missing = -array.shape[-1] % _GROUP
        padded = mx.pad(array, [(0, 0)] * 3 + [(0, missing)]) if missing else array
        return list(mx.quantize(padded, _GROUP, self._precision))

    def _unpack(self, stored: list[mx.array], width: int) -> mx.array:
        packed, scales, biases = stored
        return mx.dequantize(packed, scales, biases, _GROUP, self._precision)[..., :width]
