"""Names all that decides what a cache holds, besides the prompt. A change of any is a miss."""

import hashlib
import os
from importlib.metadata import version
from pathlib import Path

from mlxserve import __version__
from mlxserve.core.disk_cache import FORMAT

_LIBRARIES = ("mlx", "mlx-lm", "mlx-vlm", "transformers")
# Hashing whole weights would take longer than loading them.
_SAMPLE_BYTES = 2**16


def identity(folders: list[Path], *details: object) -> str:
    """Every file of a checkpoint counts: weights, adapters, and its processor's settings."""
    digest = hashlib.sha256(repr((FORMAT, __version__, details)).encode())
    digest.update(repr(list(map(version, _LIBRARIES))).encode())
    for folder in folders:
        for file in sorted(each for each in folder.glob("[!.]*") if each.is_file()):
            status = file.stat()
            digest.update(os.fsencode(f"{file.name}/{status.st_size}/{status.st_mtime_ns}/"))
            digest.update(samples(file))
    return digest.hexdigest()[:32]


def samples(file: Path) -> bytes:
    size = file.stat().st_size
    places = 0, size // 2, max(size - _SAMPLE_BYTES, 0)
    with file.open("rb") as stream:
        return b"".join(os.pread(stream.fileno(), _SAMPLE_BYTES, place) for place in places)
