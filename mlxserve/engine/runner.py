"""The model runner: the only caller of the model. Caches only store, and this fills them.

It knows sequences only by their ids, and returns logits and hidden states that are still lazy.
`prefill`, `decode` and `accept` are what every rank of a sharded model repeats.
"""

import contextlib
import itertools
from typing import Any

import mlx.core as mx

from mlxserve.engine.kv_cache.buffers import sliced
from mlxserve.engine.kv_cache.cache import KVCache, Snapshot, Span
from mlxserve.engine.kv_cache.manager import Batch, KVCacheManager
from mlxserve.engine.kv_cache.prefix import PrefixCache
from mlxserve.engine.model_io import Media, ModelOutput, PrefillInput
from mlxserve.engine.probe import Probe
from mlxserve.engine.spec_decode.drafter import Drafter
from mlxserve.models import seams
from mlxserve.models.arrays import arrays_in
from mlxserve.models.interface import Model, Row
from mlxserve.models.placement import Placement
from mlxserve.models.recurrence import Recording, find_mixers
from mlxserve.protocol.errors import Fault, ServeError

# A wider pass is a prefill. It widens a quantized cache a layer at a time, for the fused kernel.
_MAX_QUANTIZED_QUERIES = 32
# Each chunk's scores have a new size, so those in MLX's pool of freed buffers are never used again.
_MAX_POOLED_SCORE_BYTES = 2**27
# With no fused kernel, our attention reads keys once for all heads that share them. Below this many
# tokens in a batch, that saves less than it costs in Python.
_MIN_SHARED_KEYS = 2048
_NO_SEQUENCE = -1


class ModelRunner:
    """A model, its drafter if it has one, and the KV caches of their sequences."""

    def __init__(self, model: Model, kv_bits: int | None = None) -> None:
        self.model, self._kv_bits = model, kv_bits
        self.drafter: Drafter | None = None
        # The modules whose outputs each pass returns.
        self._tapped: dict[int, Any] = {}
        self.traits = self._own_traits = Probe(model, kv_bits, self._call).traits()
        if kv_bits and (reason := self.traits.unbatched_because):
            message = f"--kv-bits cannot be used with this model: {reason}"
            raise ServeError(message, Fault.UNSUPPORTED, "model")
        self._mixers = find_mixers(model.language_model)
        self.caches = KVCacheManager(self.new_caches, PrefixCache(self.traits.needs_snapshots))
        self._unverified: dict[Batch, ModelOutput] = {}

    def attach(self, drafter: Drafter | None) -> None:
        """Run with another drafter, or none. It raises, and has none, if that one fails a trial.

        No sequence may be running, and the prefix cache starts anew.
        """
        self.drafter, self._tapped, self.traits = None, {}, self._own_traits
        try:
            if drafter:
                tapped = seams.find_layers(self.model.language_model, drafter.hidden_layers)
                self.drafter, self._tapped = drafter, tapped
                batch = Batch([[_NO_SEQUENCE]], self.new_caches())
                output = self.forward(batch.caches[0], mx.array([[0, 0]]))
                self.traits = drafter.try_on(batch, output, self.traits)
        except Exception:
            self.drafter, self._tapped = None, {}
            raise
        self.caches = KVCacheManager(self.new_caches, PrefixCache(self.traits.needs_snapshots))
        if drafter:
            drafter.batches = self.caches.batches

    def new_caches(self) -> list[KVCache]:
        """An empty row's caches: the model's, and its drafter's."""
        own = KVCache(self.model.make_cache(), self._kv_bits, not self.traits.unbatched_because)
        return [own, *(self.drafter.new_caches(self._kv_bits) if self.drafter else ())]

    def prefill(self, id: int, chunk: PrefillInput, media: list[Placement]) -> mx.array | None:
        """Compute a chunk of one sequence's prompt, and publish it. Returns logits if asked."""
        batch = self.caches.batches[id]
        start, tokens = batch.caches[0].lengths[0], mx.array([chunk.tokens])
        for cache in batch.caches:
            cache.reserve(chunk.room)
        inside = [position - start for position in chunk.snapshots]
        rewindable = min(inside, default=len(chunk.tokens)) < len(chunk.tokens)
        output = self.forward(batch.caches[0], tokens, [media], rewindable)
        if self.drafter:
            self.drafter.follow_prefill(batch, output, chunk.following)
        snapshots = dict(zip(chunk.snapshots, self._snapshots(batch, output, inside), strict=True))
        # Logits that are dropped while still lazy cost nothing: the output head never runs.
        logits = output.logits[0] if chunk.wants_logits else None
        del output
        mx.eval(logits, [cache.arrays() for cache in batch.caches], arrays_in(snapshots))
        if self.traits.score_bytes and mx.get_cache_memory() > _MAX_POOLED_SCORE_BYTES:
            mx.clear_cache()
        self.caches.publish(id, chunk.keys, snapshots)
        return logits

    def decode(self, batch: Batch, tokens: mx.array, media: Media | None = None) -> ModelOutput:
        """A decode step's pass. If tokens [rows, width] include drafts, `accept` must follow."""
        output = self.forward(batch.caches[0], tokens, media, rewindable=tokens.shape[1] > 1)
        if tokens.shape[1] > 1:
            self._unverified[batch] = output
        if self.drafter:
            self.drafter.note(batch, output)
        return output

    def accept(self, batch: Batch, kept: list[int]) -> None:
        """Keep this many of the last step's tokens in each row, and take the others back."""
        self.rollback(batch.caches[0], self._unverified.pop(batch), kept)

    def unread_state(self, batch: Batch) -> list[mx.array]:
        """What must be evaluated beside a step's logits, or it would pile up as a lazy graph.

        No more than that: an evaluation in flight holds its arrays, which bars a write in place.
        """
        cache = batch.caches[0]
        return cache.other_arrays() if self.traits.logits_read_cache else cache.arrays()

    def compute_cache(self, tokens: list[int]) -> tuple[Span, Snapshot]:
        """The span and the snapshot of a few tokens. The prefix cache does not get them."""
        self.caches.allocate(_NO_SEQUENCE, [])
        self.prefill(_NO_SEQUENCE, PrefillInput(tokens, [], [], len(tokens)), [])
        batch = self.caches.batches[_NO_SEQUENCE]
        computed = sliced(batch.span(0), 0, len(tokens)), batch.snapshot(0)
        self.caches.release(_NO_SEQUENCE, [])
        return computed

    def span_layout(self) -> tuple[int, Span]:
        """How many of a span's arrays are the model's own, and the drafter's for one token."""
        own = len(self.new_caches()[0].locate(0)[0].arrays)
        return own, self.drafter.empty_slot if self.drafter else []

    def recover(self, error: Exception) -> None:
        """Call after a failed step. If the device itself is gone this raises, ending the worker."""
        self._unverified.clear()
        mx.eval(mx.ones(1) + 1)

    def forward(
        self, cache: KVCache, tokens: mx.array, media: Media | None = None, rewindable: bool = False
    ) -> ModelOutput:
        """One pass over tokens [rows, count], appended to the cache."""
        quantized = self._kv_bits and tokens.shape[1] <= _MAX_QUANTIZED_QUERIES
        unfused = self.traits.score_bytes and tokens.shape[1] == 1
        pays = quantized or (unfused and sum(cache.lengths) >= _MIN_SHARED_KEYS)
        by_group = cache.group_count > 1 or bool(pays and not self.traits.ungrouped_because)
        state = cache.recurrent.state() if rewindable else []
        replays = state and not self.traits.unreplayed_because
        recording = Recording(self._mixers) if replays else None
        with (
            recording.recording() if recording else contextlib.nullcontext(),
            seams.hidden_states(self._tapped) as hidden_states,
        ):
            logits = self._call(cache, tokens, by_group, media)
        return ModelOutput(logits, hidden_states, tokens, media, state, recording)

    def rollback(self, cache: KVCache, output: ModelOutput, kept: list[int]) -> None:
        """Leave each row with only this many tokens, at least one, of a rewindable pass."""
        fed, recurrent = output.tokens.shape[1], cache.recurrent
        if output.initial_state and min(kept) < fed:
            states = {fed: recurrent.state()}
            recurrent.restore(output.initial_state)
            if output.recording and self.traits.pads_replay:
                output.recording.replay(0, kept)
            else:
                # Stop at each different number. No row is padded, so any family can do it.
                for start, stop in itertools.pairwise([0, *sorted(set(kept) - {fed})]):
                    self._repeat(cache, output, start, stop)
                    states[stop] = recurrent.state()
                recurrent.gather([(states[count], row) for row, count in enumerate(kept)])
            mx.async_eval(cache.other_arrays() if output.recording else cache.arrays())
        cache.advance([count - fed for count in kept])

    def _repeat(self, cache: KVCache, output: ModelOutput, start: int, stop: int) -> None:
        """Take recurrent state through part of a pass: by a replay, or else by another pass."""
        if output.recording:
            output.recording.replay(start, [stop])
            return
        fed, rows = output.tokens.shape[1], len(cache.lengths)
        cache.advance([start - fed] * rows)
        self.forward(cache, output.tokens[:, start:stop], output.media)
        cache.advance([fed - stop] * rows)

    def _snapshots(self, batch: Batch, output: ModelOutput, counts: list[int]) -> list[Snapshot]:
        """The row's snapshots after these many tokens of a pass, in ascending order."""
        recurrent, fed = batch.caches[0].recurrent, output.tokens.shape[1]
        final, inside = recurrent.state(), [count for count in counts if count < fed]
        snapshots = []
        if output.recording:
            recurrent.restore(output.initial_state)
        for start, stop in itertools.pairwise([0, *inside]):
            if output.recording:
                output.recording.replay(start, [stop])
            snapshots.append(batch.snapshot(0, back=fed - stop))
        recurrent.restore(final)
        return snapshots + [batch.snapshot(0) for _ in counts[len(inside) :]]

    def _call(
        self, cache: KVCache, tokens: mx.array, by_group: bool, media: Media | None = None
    ) -> mx.array:
        count = tokens.shape[1]
        rows = list(map(Row, cache.lengths, media or [[]] * len(cache.lengths)))
        # Only prefill reaches a picture's tokens, and it has one row.
        pictures = [item for item in rows[0].within(count) if item.bidirectional]
        blocks = [(item.start - rows[0].start, item.end - rows[0].start) for item in pictures]
        one_offset = len(rows) == 1 or self.model.supplies_positions
        offset = max(cache.lengths) if one_offset else mx.array(cache.lengths)
        with cache.forward_pass(count, offset, blocks, by_group):
            return self.model.forward(tokens, cache.layers, rows)
