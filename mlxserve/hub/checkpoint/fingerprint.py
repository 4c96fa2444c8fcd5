"""Tells checkpoints apart by samples of their files. Hashing whole weights would take minutes.

`fingerprint` is the one to use. The other two name what users have stored, so their results must
never change: `tests/upgrade/` checks that a release's trained heads and disk cache are still found.
"""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from mlxserve.hub.checkpoint.weights import find_weights, named_like_weights

# A smaller file is read whole.
_MAX_WHOLE_BYTES = 2**25
# This many samples meet every large tensor, so they show a fine-tuning of only a few layers.
_NUM_SAMPLES, _SAMPLE_BYTES = 4096, 256
_BLOCK_BYTES = 2**16


def fingerprint(files: Iterable[Path]) -> str:
    """A digest of what these files hold. It is the same for a copy of them."""
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        if size <= _MAX_WHOLE_BYTES:
            content = file.read_bytes()
        else:
            content = _read_at(file, range(0, size, size // _NUM_SAMPLES), _SAMPLE_BYTES)
        digest.update(hashlib.sha256(content).digest())
    return digest.hexdigest()[:16]


def trained_head_key(target: Path) -> str:
    """The name of the folder for a model's trained head. It follows the weights when they move."""
    # By name and not by the index, so that a model keeps its head if a vision tower is added.
    names = named_like_weights(file.name for file in target.glob("*") if file.exists())
    digest = hashlib.sha256()
    for file in [target / name for name in names] or find_weights(target):
        size = file.stat().st_size
        digest.update(_read_at(file, [size * eighth // 8 for eighth in range(8)], _BLOCK_BYTES))
    return digest.hexdigest()[:16]


def disk_cache_key(folders: Iterable[Path]) -> bytes:
    """What the name of a model's disk cache is hashed from: every file of these folders.

    It includes their times, since a change that the samples miss would give wrong answers.
    """
    parts = []
    for folder in folders:
        files = sorted(path for path in folder.glob("[!.]*") if path.is_file())
        weights = find_weights(folder)
        # Where the index picks the weights, the same files can make more than one model.
        if [file.name for file in weights] != named_like_weights(file.name for file in files):
            files += weights
        for file in files:
            status = file.stat()
            start_middle_and_end = 0, status.st_size // 2, max(status.st_size - _BLOCK_BYTES, 0)
            parts.append(os.fsencode(f"{file.name}/{status.st_size}/{status.st_mtime_ns}/"))
            parts.append(_read_at(file, start_middle_and_end, _BLOCK_BYTES))
    return b"".join(parts)


def _read_at(file: Path, offsets: Iterable[int], size: int) -> bytes:
    with file.open("rb") as stream:
        return b"".join(os.pread(stream.fileno(), size, offset) for offset in offsets)
