"""Finds out at load time how a model uses its cache, and which fast paths are right for it.

The model's passes are built as lazy graphs and never evaluated, so this takes next to no time, and
the ranks of a sharded model need not meet for it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import mlx.core as mx

from mlxserve.engine.kv_cache.buffers import sliced
from mlxserve.engine.kv_cache.cache import GroupSource, KVCache, UnknownCacheError
from mlxserve.engine.spec_decode.costs import WIDTHS
from mlxserve.engine.traits import Traits
from mlxserve.models import seams
from mlxserve.models.arrays import bytes_in, dtype_name, primitives
from mlxserve.models.interface import Model
from mlxserve.models.kernels import AttentionShape, fused_widths
from mlxserve.models.recurrence import Recording, find_mixers
from mlxserve.protocol.errors import describe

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
        with _attention_calls() as calls:
            logits = self._pass(KVCache(self._model.make_cache(), batched=False), 1)
        dtype, scores = dtype_name(logits), self._score_bytes({call.shape for call in calls})
        return Traits(dtype, logits.shape[-1], reason, reason, reason, score_bytes=scores)

    def _batched(self) -> Traits:
        short, long = rows = self._rows(self._kv_bits)
        cache = self._batch([[short] * (_ROWS - 1) + [long]], self._kv_bits)
        with _attention_calls() as calls:
            logits = self._pass(cache, 1)
        if not all(call.is_masked for call in calls):
            raise ValueError("its attention does not mask padding")
        shapes, attention = {call.shape for call in calls}, cache.attention_arrays()
        layers_read = len({id(call.keys) for call in calls})
        token_bytes = {
            size: bytes_in(sliced(cache.locate(0, size)[0].row(0), 0, 1))
            for size in (None, *cache.windows)
        }
        window_bytes = sum(size * token_bytes[size] for size in cache.windows)
        takes_drafts = not _failure(lambda: self._pass(cache, 3))
        unpadded = _failure(lambda: self._try_replay(rows, [1, 5, 3]))
        unreplayed_because = unpadded and _failure(lambda: self._try_replay(rows, [3, 3]))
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
            logits_read_cache=layers_read >= cache.written_layers,
        )

    def _try_groups(self, rows: list[tuple[KVCache, int]]) -> None:
        """With handles on one group, the library must build the very graph that it does without."""
        self._pass(self._batch([rows[:1], rows], self._kv_bits), 1, by_group=True)
        exact = self._rows(None) if self._kv_bits else rows
        ours, own = (self._pass(self._batch([exact]), 3, by_group) for by_group in (True, False))
        if primitives(ours) != primitives(own):
            raise ValueError("its attention does more with the keys or the mask")

    def _try_replay(self, rows: list[tuple[KVCache, int]], stops: list[int]) -> None:
        """Replay rows up to these positions. Only one mixer of each class is evaluated for it."""
        if rows[0][0].recurrent.layers:
            cache = self._batch([rows], self._kv_bits)
            recording = Recording(find_mixers(self._model.language_model))
            with recording.recording():
                self._pass(cache, 2)
            if not recording.covers(cache.recurrent.layers) or not recording.replays_correctly(
                stops
            ):
                raise ValueError("its recurrent layers cannot be replayed on their own")

    def _rows(self, kv_bits: int | None) -> list[tuple[KVCache, int]]:
        """Two rows of unequal length."""
        caches = [KVCache(self._model.make_cache(), kv_bits) for _ in range(2)]
        for length, cache in enumerate(caches, start=1):
            self._pass(cache, length)
            # Only their shapes matter, and the graphs behind them would slow `primitives`.
            for array in cache.attention_arrays():
                array[:] = mx.array(0, array.dtype)
        return [(cache, 0) for cache in caches]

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


class _AttentionCall(NamedTuple):
    shape: AttentionShape
    keys: mx.array
    is_masked: bool


@contextlib.contextmanager
def _attention_calls() -> Iterator[list[_AttentionCall]]:
    """Collect the calls of MLX's attention."""
    calls = []

    def observe(queries: mx.array, keys: mx.array, values: mx.array, **options: Any) -> mx.array:
        heads = queries.shape[1], keys.shape[1]
        shape = AttentionShape(*heads, keys.shape[-1], values.shape[-1], queries.itemsize)
        calls.append(_AttentionCall(shape, keys, isinstance(options.get("mask"), mx.array)))
        return seams.attention(queries, keys, values, **options)

    with seams.attention_replaced(observe):
        yield calls


def _failure(attempt: Callable[[], object]) -> str | None:
    """Why an attempt fails, or None if it works."""
    try:
        attempt()
    except Exception as error:
        return describe(error, 160).partition(": ")[2]
    return None
