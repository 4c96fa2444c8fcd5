"""Learns how a model uses its cache, from graphs that are built and never evaluated."""

from dataclasses import dataclass

import mlx.core as mx

from mlxserve.core.errors import describe
from mlxserve.worker.arrays import bytes_in
from mlxserve.worker.generate.kv_cache.cache import BatchCache, SoloCache, UnknownCacheError
from mlxserve.worker.models.interface import Model

# A prime that no model has as its head count: a mask cannot broadcast over the wrong axis unseen.
_ROWS = 11


@dataclass(frozen=True)
class Traits:
    unbatched_because: str | None
    needs_snapshots: bool
    # What a row costs: this much for each token, and this much whatever its length.
    token_bytes: int
    state_bytes: int
    dtype: str
    vocabulary: int
    takes_drafts: bool = False


def measure(model: Model, kv_bits: int | None = None) -> Traits:
    if not model.can_batch:
        return _solo(model, "its layers cannot tell padding from tokens")
    try:
        return _batched(model, kv_bits)
    except UnknownCacheError as error:
        return _solo(model, str(error))
    except Exception as error:
        return _solo(model, f"its layers reject rows of unequal length ({describe(error, 120)})")


def _batched(model: Model, kv_bits: int | None) -> Traits:
    short, long, batch = (BatchCache(model, kv_bits) for _ in range(3))
    short.forward(mx.zeros((1, 1), mx.int32))
    long.forward(mx.zeros((1, 2), mx.int32))
    batch.gather([(short, 0)] * (_ROWS - 1) + [(long, 0)])
    logits = batch.forward(mx.zeros((_ROWS, 1), mx.int32))
    if logits.shape[:2] != (_ROWS, 1):
        raise ValueError(f"logits of shape {logits.shape}")
    return Traits(
        unbatched_because=None,
        needs_snapshots=batch.needs_snapshots,
        token_bytes=bytes_in(batch.span(0, 0, 1)),
        state_bytes=batch.full_snapshot_bytes(),
        dtype=_dtype(logits),
        vocabulary=logits.shape[2],
        takes_drafts=_takes_drafts(batch),
    )


def _takes_drafts(batch: BatchCache) -> bool:
    try:
        return batch.forward(mx.zeros((_ROWS, 3), mx.int32)).shape[:2] == (_ROWS, 3)
    except Exception:
        return False


def _solo(model: Model, reason: str) -> Traits:
    logits = SoloCache(model).forward(mx.zeros((1, 1), mx.int32))
    return Traits(reason, True, 0, 0, _dtype(logits), logits.shape[-1])


def _dtype(logits: mx.array) -> str:
    return str(logits.dtype).removeprefix("mlx.core.")
