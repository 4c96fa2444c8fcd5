"""Learns how a model uses its cache, from graphs that are built and never evaluated."""

from dataclasses import dataclass

import mlx.core as mx

from mlxserve.core.errors import describe
from mlxserve.worker.engine.cache import BatchCache, SoloCache, UnknownCacheError
from mlxserve.worker.engine.model import Model
from mlxserve.worker.engine.state import bytes_in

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


def measure(model: Model) -> Traits:
    if not model.can_batch:
        return _solo(model, "its layers cannot tell padding from tokens")
    try:
        return _batched(model)
    except UnknownCacheError as error:
        return _solo(model, str(error))
    except Exception as error:
        return _solo(model, f"its layers reject rows of unequal length ({describe(error, 120)})")


def _batched(model: Model) -> Traits:
    short, long, batch = BatchCache(model), BatchCache(model), BatchCache(model)
    short.forward(mx.zeros((1, 1), mx.int32))
    long.forward(mx.zeros((1, 2), mx.int32))
    batch.gather([(short, [0] * (_ROWS - 1)), (long, [0])])
    logits = batch.forward(mx.zeros((_ROWS, 1), mx.int32))
    if logits.shape[:2] != (_ROWS, 1):
        raise ValueError(f"logits of shape {logits.shape}")
    return Traits(
        unbatched_because=None,
        needs_snapshots=batch.needs_snapshots,
        token_bytes=bytes_in(batch.span(0, 0, 1)),
        state_bytes=batch.full_snapshot_bytes(),
        dtype=_dtype(logits),
    )


def _solo(model: Model, reason: str) -> Traits:
    logits = SoloCache(model).forward(mx.zeros((1, 1), mx.int32))
    return Traits(reason, needs_snapshots=True, token_bytes=0, state_bytes=0, dtype=_dtype(logits))


def _dtype(logits: mx.array) -> str:
    return str(logits.dtype).removeprefix("mlx.core.")
