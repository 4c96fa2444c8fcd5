"""Finds out at load time how a model uses its cache, and which fast paths are right for it.

The model's passes are built as lazy graphs and never evaluated, so this takes next to no time, and
the ranks of a sharded model need not meet for it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

from mlxserve.core.errors import describe
from mlxserve.worker.arrays import bytes_in, dtype_name, primitives
from mlxserve.worker.generate.kv_cache.buffers import sliced
from mlxserve.worker.generate.kv_cache.cache import GroupSource, KVCache, UnknownCacheError
from mlxserve.worker.generate.spec_decode.costs import WIDTHS
from mlxserve.worker.generate.traits import Traits
from mlxserve.worker.models import seams
from mlxserve.worker.models.interface import Model
from mlxserve.worker.models.kernels import AttentionShape, fused_widths
from mlxserve.worker.models.recurrence import Recording, find_mixers

# A prime that no model has as its head count: a mask cannot broadcast over the wrong axis unseen.
_ROWS = 11
# For a family that computes attention without MLX's function.
_ASSUMED_ATTENTION = AttentionShape(heads=32, kv_heads=32, key_width=0, value_width=0, itemsize=2)

# Gives the logits of a pass over a cache and tokens, with or without attention by group.
Forward = Callable[[KVCache, mx.array, bool], mx.array]


class Probe:
    """Tries a model on small caches."""

    def __init__(self, model: Model, kv_bits: int | None, forward: Forward) -> None:
        self._model, self._kv_bits, self._forward = model, kv_bits, forward
        self._on_gpu = mx.default_device() == mx.gpu

    def traits(self) -> Traits:
        """Try the model on our batched cache, or else on the library's own, for a single row."""
        reason = "its layers cannot tell padding from tokens"
        try:
            if self._model.can_batch:
                return self._batched()
        except UnknownCacheError as error:
            reason = str(error)
        except Exception as error:
            reason = f"its layers reject rows of unequal length ({describe(error, 120)})"
        with _attention_shapes() as shapes:
            logits = self._pass(KVCache(self._model.make_cache(), batched=False), 1)
        dtype, scores = dtype_name(logits), self._score_bytes(shapes)
        return Traits(dtype, logits.shape[-1], reason, reason, reason, score_bytes=scores)

    def _batched(self) -> Traits:
        rows = self._rows(self._kv_bits)
        cache = self._batch([rows], self._kv_bits)
        with _attention_shapes() as shapes:
            logits = self._pass(cache, 1)
        attention = cache.attention_arrays()
        token_bytes = {
            size: bytes_in(sliced(cache.locate(0, size)[0].row(0), 0, 1))
            for size in (None, *cache.windows)
        }
        window_bytes = sum(size * token_bytes[size] for size in cache.windows)
        logits_read_cache = primitives(logits) == primitives(logits, attention)
        takes_drafts = not _failure(lambda: self._pass(cache, 3))
        unpadded = _failure(lambda: self._try_replay(self._batch([rows], self._kv_bits), [1, 5, 3]))
        unreplayed_because = unpadded and _failure(lambda: self._try_replay(cache, [3, 3]))
        return Traits(
            dtype=dtype_name(logits),
            vocabulary=logits.shape[2],
            ungrouped_because=_failure(lambda: self._try_groups(rows)),
            unreplayed_because=unreplayed_because,
            pads_replay=not unpadded,
            is_recurrent=bool(cache.recurrent.layers),
            needs_snapshots=cache.needs_snapshots,
            snapshots_in_pass=not unreplayed_because,
            token_bytes=token_bytes[None],
            state_bytes=window_bytes + bytes_in(cache.recurrent.snapshot(0)),
            score_bytes=self._score_bytes(shapes) if attention else 0,
            draft_widths=tuple(fused_widths(shapes, WIDTHS, self._on_gpu)) if takes_drafts else (),
            logits_read_cache=logits_read_cache,
        )

    def _try_groups(self, rows: list[tuple[KVCache, int]]) -> None:
        """With handles on one group, the library must build the very graph that it does without."""
        exact = self._rows(None) if self._kv_bits else rows
        for width in (1, 3):
            own, ours = (self._pass(self._batch([exact]), width, by) for by in (False, True))
            if primitives(own) != primitives(ours):
                raise ValueError("its attention does more with the keys or the mask")
        self._pass(self._batch([rows[:3], rows[3:]], self._kv_bits), 1, by_group=True)

    def _try_replay(self, cache: KVCache, stops: list[int]) -> None:
        """Replay rows up to these positions. Only a few mixers are evaluated for it."""
        if cache.recurrent.layers:
            recording = Recording(find_mixers(self._model.language_model))
            with recording.recording():
                self._pass(cache, 2)
            if not (
                recording.covers(cache.recurrent.layers) and recording.replays_correctly(stops)
            ):
                raise ValueError("its recurrent layers cannot be replayed on their own")

    def _rows(self, kv_bits: int | None) -> list[tuple[KVCache, int]]:
        """Rows of unequal length."""
        short, long = (KVCache(self._model.make_cache(), kv_bits) for _ in range(2))
        self._pass(short, 1)
        self._pass(long, 2)
        return [(short, 0)] * (_ROWS - 1) + [(long, 0)]

    def _batch(self, groups: list[list[tuple[KVCache, int]]], bits: int | None = None) -> KVCache:
        cache = KVCache(self._model.make_cache(), bits)
        cache.gather([GroupSource(rows) for rows in groups])
        return cache

    def _pass(self, cache: KVCache, width: int, by_group: bool = False) -> mx.array:
        tokens = mx.zeros((len(cache.lengths), width), mx.int32)
        logits = self._forward(cache, tokens, by_group)
        if logits.shape[:2] != tokens.shape:
            raise ValueError(f"logits of shape {logits.shape}")
        return logits

    def _score_bytes(self, shapes: set[AttentionShape]) -> int:
        return max(shape.score_bytes(self._on_gpu) for shape in shapes or {_ASSUMED_ATTENTION})


@contextlib.contextmanager
def _attention_shapes() -> Iterator[set[AttentionShape]]:
    """Collect the shapes with which the model calls MLX's attention."""
    shapes = set()

    def observe(queries: mx.array, keys: mx.array, values: mx.array, **options: Any) -> mx.array:
        heads = queries.shape[1], keys.shape[1]
        shapes.add(AttentionShape(*heads, keys.shape[-1], values.shape[-1], queries.itemsize))
        return seams.attention(queries, keys, values, **options)

    with seams.attention_replaced(observe):
        yield shapes


def _failure(attempt: Callable[[], object]) -> str | None:
    """Why an attempt fails, or None if it works."""
    try:
        attempt()
    except Exception as error:
        return describe(error, 160).partition(": ")[2]
    return None
