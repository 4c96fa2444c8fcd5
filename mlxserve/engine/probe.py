"""Finds out at load time how a model uses its cache, and which fast paths are right for it.

The model's passes are built as lazy graphs and never evaluated, so this takes next to no time, and
the ranks of a sharded model need not meet for it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import mlx.core as mx

from mlxserve.engine.forward import call_model
from mlxserve.engine.kv_cache.buffers import sliced
from mlxserve.engine.kv_cache.cache import CacheRow, GroupSource, KVCache, UnknownCacheError
from mlxserve.engine.kv_cache.feed import Feed
from mlxserve.engine.spec_decode.costs import WIDTHS
from mlxserve.engine.traits import Traits
from mlxserve.models import kernels, seams
from mlxserve.models.arrays import bytes_in, dtype_name, primitives
from mlxserve.models.interface import Model
from mlxserve.models.kernels import AttentionShape
from mlxserve.models.mixer_trial import MixerTrial, watch_mixers
from mlxserve.models.recurrence import Mixer
from mlxserve.protocol.errors import describe

# A prime that no model has as its head count: a mask cannot broadcast over the wrong axis unseen.
_ROWS = 11
# A short prefill chunk, and a long context, at which to ask whether attention is fused.
_CHUNK, _CONTEXT = 64, 16_384
# A token's activations, in hidden states. An MLP holds three arrays of about four each, and a
# mixture of experts a few for each of its chosen experts.
_ACTIVATIONS = 24
# For a family that computes attention without MLX's function.
_ASSUMED_SCORE_BYTES = AttentionShape(32, 32, 0, 0, mx.bfloat16).score_bytes


class Probe:
    """Tries a model on small caches."""

    def __init__(self, model: Model, kv_bits: int | None) -> None:
        self._model = model
        self._kv_bits = kv_bits
        # `traits` sets these, for the fast paths that work.
        self.mixers: list[Mixer] = []
        self.final_norm: Any = None
        self._hidden_bytes = 0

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
        return Traits(
            dtype=dtype_name(logits),
            vocabulary=logits.shape[-1],
            unbatched_because=reason,
            ungrouped_because=reason,
            unreplayed_because=reason,
            unpacked_because=reason,
            score_bytes=_score_bytes({call.shape for call in calls}),
        )

    def _batched(self) -> Traits:
        short, long = rows = self._rows(self._kv_bits)
        cache = self._batch([[short] * (_ROWS - 1) + [long]], self._kv_bits)
        with _attention_calls() as calls:
            logits = self._pass(cache, 1)
        if not all(call.is_masked for call in calls):
            raise ValueError("its attention does not mask padding")
        shapes = {call.shape for call in calls}
        num_layers_read = len({id(call.keys) for call in calls})

        ungrouped_because = _failure(lambda: self._try_groups(rows))
        unreplayed_because = None
        pads_replay = False
        if cache.recurrent.layers:
            trials: list[MixerTrial] = []
            unreplayed_because = _failure(lambda: trials.extend(self._try_mixers(rows)))
            pads_replay = not _failure(lambda: _try_padded_replay(trials))
        unpacked_because = ungrouped_because or unreplayed_because or _failure(self._try_packing)

        draft_widths: tuple[int, ...] = WIDTHS
        if _failure(lambda: self._pass(cache, 3)):
            draft_widths = ()
        elif ungrouped_because:
            # Its attention is not ours to split into fused calls.
            draft_widths = tuple(width for width in WIDTHS if _stays_fused(shapes, width))
        return Traits(
            dtype=dtype_name(logits),
            vocabulary=logits.shape[2],
            ungrouped_because=ungrouped_because,
            unreplayed_because=unreplayed_because,
            unpacked_because=unpacked_because,
            pads_replay=pads_replay,
            is_recurrent=bool(cache.recurrent.layers),
            needs_snapshots=cache.needs_snapshots,
            snapshots_in_pass=not unreplayed_because,
            borrows_cache=self._last_layer_borrows(calls, cache),
            token_bytes=_token_bytes(cache, None),
            window=max(cache.windows, default=0),
            window_token_bytes=sum(_token_bytes(cache, size) for size in cache.windows),
            recurrent_bytes=bytes_in(cache.recurrent.snapshot(0)),
            activation_bytes=_ACTIVATIONS * self._hidden_bytes,
            score_bytes=_score_bytes(shapes) if cache.attention_arrays() else 0,
            draft_widths=draft_widths,
            logits_read_cache=num_layers_read >= cache.written_layers,
        )

    def _try_groups(self, rows: list[CacheRow]) -> None:
        """With handles, the library must do nothing but attend, as it does without them."""
        try:
            self._pass(self._batch([rows[:1], rows], self._kv_bits), 1, handles=True)
        except (AttributeError, TypeError) as error:
            raise ValueError("its attention computes on the cached keys or the mask") from error
        exact = self._rows(None) if self._kv_bits else rows
        # Two queries are never split into several calls, and unequal rows always get an array mask.
        with_handles = self._pass(self._batch([exact]), 2, handles=True)
        without_handles = self._pass(self._batch([exact]), 2)
        if primitives(with_handles) != primitives(without_handles):
            raise ValueError("its attention does more with the keys or the mask")

    def _try_mixers(self, rows: list[CacheRow]) -> list[MixerTrial]:
        """Run the recurrent layers by segment. Only one mixer of each class is evaluated for it."""
        cache = self._batch([rows], self._kv_bits)
        with watch_mixers(self._model.language_model) as watched:
            self._pass(cache, 2)
        written = {id(array) for mixer in watched for array in mixer.state}
        state_arrays = [array for layer in cache.recurrent.layers for array in layer.cache]
        if not all(id(array) in written for array in state_arrays):
            raise ValueError("its recurrent layers cannot be replayed on their own")
        one_of_each = {type(one.mixer.module): one for one in watched}
        trials = [MixerTrial(one) for one in one_of_each.values()]
        if not all(trial.packs() and trial.replays([3, 3, 3]) for trial in trials):
            raise ValueError("its recurrent layers cannot be replayed on their own")
        self.mixers = [one.mixer for one in watched]
        return trials

    def _try_packing(self) -> None:
        """Feed a batch's rows and a new prompt different numbers of tokens, and want few logits."""
        final_norm = seams.find_layers(self._model.language_model, [-1])[-1]
        batch = self._batch([self._rows(self._kv_bits)], self._kv_bits)
        prompt = KVCache(self._model.make_cache(), self._kv_bits)
        feeds = [Feed(batch, [1, 3]), Feed(prompt, [_ROWS - 4])]
        with (
            seams.hidden_states({-1: final_norm}) as states,
            seams.logits_only_at(final_norm, [0, 1, _ROWS - 1]),
        ):
            logits, _ = call_model(self._model, feeds, mx.zeros(_ROWS, mx.int32), True, self.mixers)
        if logits.shape[:2] != (1, 3):
            raise ValueError("its output head does not follow its final norm")
        self.final_norm = final_norm
        self._hidden_bytes = states[-1].nbytes // _ROWS

    def _last_layer_borrows(self, calls: list["_AttentionCall"], cache: KVCache) -> bool:
        """Whether the last layer attends to the keys of an earlier one."""
        if len(calls) <= cache.written_layers:
            return False
        return any(call.keys is calls[-1].keys for call in calls[:-1])

    def _rows(self, kv_bits: int | None) -> list[CacheRow]:
        """Two rows of unequal length."""
        caches = [KVCache(self._model.make_cache(), kv_bits) for _ in range(2)]
        for length, cache in enumerate(caches, start=1):
            self._pass(cache, length)
            # Only their shapes matter, and the graphs behind them would slow `primitives`.
            for array in cache.attention_arrays():
                array[:] = mx.array(0, array.dtype)
        return [CacheRow(cache, 0) for cache in caches]

    def _batch(self, groups: list[list[CacheRow]], kv_bits: int | None = None) -> KVCache:
        cache = KVCache(self._model.make_cache(), kv_bits)
        cache.gather([GroupSource(rows) for rows in groups])
        return cache

    def _pass(self, cache: KVCache, width: int, handles: bool = False) -> mx.array:
        shape = len(cache.lengths), width
        tokens = mx.zeros(shape, mx.int32).flatten()
        logits, _ = call_model(self._model, [Feed.rectangle(cache, width)], tokens, handles, [])
        if logits.shape[:2] != shape:
            raise ValueError(f"logits of shape {logits.shape}")
        return logits


class _AttentionCall(NamedTuple):
    shape: AttentionShape
    keys: mx.array
    is_masked: bool


@contextlib.contextmanager
def _attention_calls() -> Iterator[list[_AttentionCall]]:
    """Collect the calls of MLX's attention."""
    calls = []

    def observe(queries: mx.array, keys: mx.array, values: mx.array, **options: Any) -> mx.array:
        is_masked = isinstance(options.get("mask"), mx.array)
        calls.append(_AttentionCall(AttentionShape.of(queries, keys, values), keys, is_masked))
        return seams.attention(queries, keys, values, **options)

    with seams.attention_replaced(observe):
        yield calls


def _try_padded_replay(trials: list[MixerTrial]) -> None:
    if not all(trial.replays([1, 5, 3]) for trial in trials):
        raise ValueError("its recurrent layers take padding for tokens")


def _token_bytes(cache: KVCache, window: int | None) -> int:
    """What one token takes in the layers with this window."""
    return bytes_in(sliced(cache.locate(0, window)[0].row(0), 0, 1))


def _score_bytes(shapes: set[AttentionShape]) -> int:
    if not shapes:
        return _ASSUMED_SCORE_BYTES
    unfused = [shape for shape in shapes if not kernels.is_fused(shape, _CHUNK, _CONTEXT, "causal")]
    return max((shape.score_bytes for shape in unfused), default=0)


def _stays_fused(shapes: set[AttentionShape], width: int) -> bool:
    """Whether no layer loses, at this width, a fused kernel that it has for a single token."""
    fused = [shape for shape in shapes if kernels.is_fused(shape, 1, _CONTEXT, "array")]
    return all(kernels.is_fused(shape, width, _CONTEXT, "array") for shape in fused)


def _failure(attempt: Callable[[], object]) -> str | None:
    """Why an attempt fails, or None if it works."""
    try:
        attempt()
    except Exception as error:
        return describe(error, 160).partition(": ")[2]
    return None
