"""Finds the folder that holds a model's entries, also after an upgrade.

What an entry holds is decided by the checkpoint's files, a few settings, and the code that computes
it. Our own code changes `FORMAT` if it changes that. A library's version says little either way, so
a folder that other versions wrote is used if the model's source is the same, and they compute the
same for the start of one of its prompts. The source stands for what only a long context would show.
"""

import hashlib
import inspect
import itertools
import logging
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxserve.engine.kv_cache.buffers import Arrays, sliced
from mlxserve.engine.kv_cache.cache import Snapshot, Span
from mlxserve.engine.kv_cache.disk.convert import from_raw
from mlxserve.engine.kv_cache.disk.store import DiskStore, SpanLayout
from mlxserve.hub.checkpoint.fingerprint import disk_cache_key
from mlxserve.models.arrays import agree
from mlxserve.system.disk_cache import FORMAT, LABEL, DiskCacheFolder

log = logging.getLogger(__name__)

_LIBRARIES = ("mlx", "mlx-lm", "mlx-vlm", "transformers")
# mlxserve 0.1.0 hashed its own version into a folder's name, and labelled none. That version is
# still hashed, so its folders keep their names. These are the libraries that it was released with.
_FIRST_RELEASE = "0.1.0"
_FIRST_LIBRARIES = ["0.32.5", "0.32.2", "0.8.6", "5.27.1"]
# The tokens that are computed again to check a folder.
_MIN_CHECKED, _MAX_CHECKED = 4, 32


def open_store(
    folder: DiskCacheFolder,
    checkpoints: list[Path],
    details: tuple[object, ...],
    compute: Callable[[list[int]], tuple[Span, Snapshot]],
    layout: SpanLayout | None = None,
    source: str = "",
) -> DiskStore:
    """The store for these checkpoints and settings.

    `compute` gives the cache of a few tokens, and `source` is the model's `source_digest`.
    """
    files = disk_cache_key(checkpoints)
    name = _name(files, details, list(map(version, _LIBRARIES)))
    # An empty file of this name says that a folder is this model's, and right for these libraries.
    model = _name(files, details, [])
    label = f"{model}.{name}.{source}{LABEL}"
    labelled = sorted(path.parent.name for path in folder.path.glob(f"*/{model}.*{LABEL}"))
    for candidate in dict.fromkeys([name, *labelled, _name(files, details, _FIRST_LIBRARIES)]):
        # Other libraries may encode a picture differently, so pictures in their folder must miss.
        media_salt = "" if candidate == name else name
        store = DiskStore(folder, candidate, label, media_salt, layout)
        if not store.exists:
            continue
        if candidate != name and not _had_source(folder.path / candidate, source):
            log.info("The model's code in its library has changed: the disk cache starts anew")
            continue
        if candidate == name or store.is_labelled or _computes_the_same(store, compute):
            store.add_label()
            return store
    return DiskStore(folder, name, label, layout=layout)


def source_digest(module: Any) -> str:
    """A hash of the model libraries' source that a model's layers and its config come from."""
    kinds = {kind for layer in module.modules() for kind in type(layer).__mro__}
    files = set()
    for kind in kinds:
        if kind.__module__.startswith(("mlx_lm.", "mlx_vlm.")):
            file = Path(inspect.getfile(kind))
            files |= {file, *file.parent.glob("config.py")}
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()[:16]


def _name(files: bytes, details: tuple[object, ...], libraries: list[str]) -> str:
    text = repr((FORMAT, _FIRST_RELEASE, details)) + repr(libraries)
    return hashlib.sha256(text.encode() + files).hexdigest()[:32]


def _had_source(subfolder: Path, source: str) -> bool:
    """Whether a folder's labels name this source, or none, as those of earlier releases do."""
    named = {label.stem.split(".")[2] for label in subfolder.glob(f"*.*.*{LABEL}")}
    return not named or source in named


def _computes_the_same(
    store: DiskStore, compute: Callable[[list[int]], tuple[Span, Snapshot]]
) -> bool:
    """Compute the start of a stored prompt again, and compare it with what was stored."""
    for keys, raw in store.first_spans():
        # A picture's keys and a salted one are negative, and do not tell which tokens they were.
        tokens = list(itertools.takewhile(lambda key: key >= 0, keys[:_MAX_CHECKED]))
        if len(tokens) >= _MIN_CHECKED and any(raw):
            num_arrays = store.layout.num_model_arrays
            stored = sliced(from_raw(raw), 0, len(tokens))[:num_arrays]
            span, snapshot = compute(tokens)
            span = span[:num_arrays]
            any_snapshot = store.any_snapshot()
            same = (
                _kinds(stored) == _kinds(span)
                and (not any_snapshot or _kinds(from_raw(any_snapshot)) == _kinds(snapshot))
                and all(map(_same_numbers, stored, span))
            )
            if not same:
                log.info("The model libraries now compute otherwise: the disk cache starts anew")
            return same
    return False


def _kinds(arrays: Arrays) -> list[object]:
    """Types and shapes, but for the axis along which attention's arrays hold tokens."""
    return [a if a is None else (a.dtype, a.shape[:2], a.shape[-1]) for a in arrays]


def _same_numbers(stored: mx.array | None, computed: mx.array | None) -> bool:
    """Packed quantized numbers change with any rounding, so their scales and biases stand in."""
    if stored is None or computed is None or stored.dtype == mx.uint32:
        return True
    return agree(stored, computed)
