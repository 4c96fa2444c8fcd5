"""Converts between MLX's arrays and the bytes that the disk's threads handle.

Those threads do no MLX work: they see only the memory of arrays that the engine has evaluated.
"""

import mlx.core as mx
import numpy as np

from mlxserve.engine.kv_cache.buffers import Arrays
from mlxserve.engine.kv_cache.disk.record import RawArray, RawArrays
from mlxserve.engine.kv_cache.disk.store import SpanLayout
from mlxserve.models.arrays import dtype_name


def to_raw(arrays: Arrays) -> RawArrays:
    def convert(array: mx.array) -> RawArray:
        view = memoryview(array)  # type: ignore[arg-type]
        data = np.frombuffer(view if view.c_contiguous else view.tobytes(), np.uint8)
        shape = (*array.shape[:-1], array.shape[-1] * array.itemsize)
        return RawArray(dtype_name(array), data.reshape(shape))

    return [None if array is None else convert(array) for array in arrays]


def from_raw(arrays: RawArrays) -> Arrays:
    return [
        None if raw is None else mx.array(raw.data).view(getattr(mx, raw.dtype)) for raw in arrays
    ]


def span_layout(num_model_arrays: int, drafter: Arrays) -> SpanLayout:
    """The layout of spans with this many arrays of the model's, and then these of a drafter's."""
    return SpanLayout(num_model_arrays, to_raw(drafter))
