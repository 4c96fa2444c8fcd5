"""Names all that decides what a cache holds, besides the prompt. A change of any is a miss."""

import hashlib
import os
from importlib.metadata import version
from pathlib import Path

from mlxserve import __version__
from mlxserve.core.prompt_folder import FORMAT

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
            with file.open("rb") as stream:
                for place in (0, status.st_size // 2, max(status.st_size - _SAMPLE_BYTES, 0)):
                    digest.update(os.pread(stream.fileno(), _SAMPLE_BYTES, place))
    return digest.hexdigest()[:32]
