"""Reads an adapter's updates from its file, a layer at a time.

`mx.load` is not used, since a trainer may rewrite the file meanwhile. When one of its lazy reads
fails, MLX also fails or blocks other work on that stream, which here is other requests' passes.
"""

from collections.abc import Generator
from typing import Any, BinaryIO

import mlx.core as mx
import numpy as np

from mlxserve.hub.checkpoint.adapter import Adapter, Update
from mlxserve.hub.checkpoint.files import broken, read_header
from mlxserve.models.arrays import arrays_in
from mlxserve.models.lora.factors import Factors

_TYPES = {"F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16}


def read_updates(files: Adapter, dtype: mx.Dtype) -> Generator[None, None, dict[str, Factors]]:
    """Each layer's tensors, arranged as they are stored. It yields after each layer.

    The scale is applied, and the matrices are then held in this type. Trainers save float32, which
    would be twice the size.
    """
    updates = {}
    try:
        with files.file.open("rb") as stream:
            reader = _Reader(files, stream)
            for name, update in files.updates.items():
                updates[name] = reader.factors(update, dtype)
                mx.eval(arrays_in(updates[name]))
                yield
    except (OSError, LookupError, TypeError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is truncated or damaged"
        raise broken(files.file, f"cannot be read ({cause})") from error
    return updates


class _Reader:
    """An open safetensors file."""

    def __init__(self, files: Adapter, stream: BinaryIO) -> None:
        self._file = files.file
        self._stream = stream
        self._header, self._data_start = read_header(files.file)

    def factors(self, update: Update, dtype: mx.Dtype) -> Factors:
        a, b = self._tensor(update.a), update.scale * self._tensor(update.b)
        factors = Factors(a.astype(dtype), b.astype(dtype))
        if update.magnitude:
            factors.gain = self._tensor(update.magnitude)
        if update.bias:
            factors.shift = update.scale * self._tensor(update.bias)
        return factors

    def _tensor(self, name: str) -> mx.array:
        """A tensor in float32."""
        entry: dict[str, Any] = self._header[name]
        if entry["dtype"] not in _TYPES:
            raise broken(self._file, f"holds {name} as {entry['dtype']}, not F32, F16 or BF16")
        start, end = entry["data_offsets"]
        self._stream.seek(self._data_start + start)
        data = mx.array(np.frombuffer(self._stream.read(end - start), np.uint8))
        return data.view(_TYPES[entry["dtype"]]).reshape(entry["shape"]).astype(mx.float32)
