"""One file of the disk cache: a magic line, a header's length, the header, arrays, and a CRC-32."""

import math
import os
import zlib
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from mlxserve.system.disk_cache import FORMAT
from mlxserve.system.files import PRIVATE, atomic_write

_MAGIC = f"mlxserve prompt cache {FORMAT}\n".encode()
_NUMBER_BYTES = 4


class RawArray(NamedTuple):
    """An array of any of MLX's types, as bytes along its last axis."""

    dtype: str
    data: NDArray[np.uint8]


RawArrays = list[RawArray | None]


class _Header(msgspec.Struct):
    # The file's own name, which holds a hash of the model and of the prompt so far.
    name: str
    keys: bytes
    arrays: list[tuple[str, list[int]] | None]


class DamagedError(Exception):
    """A file is not the entry that its name says."""


def write(path: Path, keys: bytes, arrays: RawArrays) -> None:
    """Write a file atomically. It is not synced: what a power cut tears fails its checksum."""
    shapes = [raw and (raw.dtype, list(raw.data.shape)) for raw in arrays]
    header = msgspec.msgpack.encode(_Header(path.name, keys, shapes))
    pieces: list[Any] = [np.ascontiguousarray(raw.data).reshape(-1).data for raw in arrays if raw]
    checksum = 0
    with atomic_write(path, mode=PRIVATE) as file:
        for piece in (_MAGIC, len(header).to_bytes(_NUMBER_BYTES), header, *pieces):
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        file.write(checksum.to_bytes(_NUMBER_BYTES))


def read_keys(path: Path) -> bytes:
    """A file's keys, from its header. They are not checked until the whole file is read."""
    with path.open("rb") as file:
        return _read_header(file, path).keys


def read(path: Path) -> tuple[bytes, RawArrays]:
    """A file's keys and arrays, once its checksum has been checked."""
    with path.open("rb") as file:
        header = _read_header(file, path)
        offset = file.tell()
        file.seek(0)
        content = np.fromfile(file, np.uint8)
    if zlib.crc32(content[:-_NUMBER_BYTES].data) != int.from_bytes(content[-_NUMBER_BYTES:].data):
        raise DamagedError("it is cut short or damaged")
    arrays: RawArrays = []
    for entry in header.arrays:
        if entry is None:
            arrays.append(None)
            continue
        dtype, shape = entry
        size = math.prod(shape)
        arrays.append(RawArray(dtype, content[offset : offset + size].reshape(shape)))
        offset += size
    return header.keys, arrays


def _read_header(file: BinaryIO, path: Path) -> _Header:
    if file.read(len(_MAGIC)) != _MAGIC:
        raise DamagedError("it is no entry of this version's")
    size = min(int.from_bytes(file.read(_NUMBER_BYTES)), os.fstat(file.fileno()).st_size)
    try:
        header = msgspec.msgpack.decode(file.read(size), type=_Header)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise DamagedError("it is cut short or damaged") from None
    if header.name != path.name:
        raise DamagedError("it belongs to another model or prompt")
    return header
