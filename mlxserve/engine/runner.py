"""The model runner: runs forward passes, and keeps the KV caches that they fill.

It knows sequences only by their ids. A pass is built by `execute`, and started on the device by
`launch`. Once its results have been read, `accept` takes rejected drafts back, and `publish` shares
a prefill chunk. Every rank of a sharded model repeats those four calls.
"""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

import mlx.core as mx

from mlxserve.engine.adapters import AdapterCache
from mlxserve.engine.forward import call_model, is_rectangle
from mlxserve.engine.kv_cache.buffers import sliced
from mlxserve.engine.kv_cache.cache import KVCache, Snapshot, Span
from mlxserve.engine.kv_cache.feed import Feed
from mlxserve.engine.kv_cache.manager import Batch, KVCacheManager
from mlxserve.engine.kv_cache.prefix import PrefixCache
from mlxserve.engine.model_io import ChunkInput, ModelOutput, PassInput
from mlxserve.engine.probe import Probe
from mlxserve.engine.spec_decode.drafter import Drafter
from mlxserve.engine.traits import BASE_SCORE_BYTES
from mlxserve.models import seams
from mlxserve.models.arrays import all_finite, arrays_in
from mlxserve.models.interface import Model
from mlxserve.models.lora.handle import Lora
from mlxserve.models.optimizations.optimizer import Optimizer
from mlxserve.models.placement import Placement
from mlxserve.models.recurrence import State, join_rows, rows_of
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.tuning import Choices

# Each chunk's scores have a new size, so those in MLX's pool of freed buffers are never used again.
_MAX_POOLED_SCORE_BYTES = 2**27
# With no fused kernel, our attention reads keys once for all heads that share them. Below this many
# tokens in a batch, that saves less than it costs in Python.
_MIN_SHARED_KEYS = 2048
# An idle GPU is started after a pass's first layer, and is given more after each so many.
_LAUNCH_LAYERS = 4
_NO_SEQUENCE = -1


class ModelRunner:
    """A model, its drafter if it has one, and the KV caches of their sequences."""

    def __init__(
        self, model: Model, kv_bits: int | None = None, choices: Choices | None = None
    ) -> None:
        """`choices` are those of its optimizations. With None, the model runs unchanged."""
        self.model = model
        # Before the probe, which must see the model as it will run.
        self.optimizer = Optimizer(model)
        self.optimizer.use(choices)
        self.drafter: Drafter | None = None
        self.adapters = AdapterCache(model)
        # A CPU has only the cores that Python is using too, and gains nothing by starting early.
        self.launches_early = mx.default_device() == mx.gpu
        self._kv_bits = kv_bits
        probe = Probe(model, kv_bits)
        self.traits = self._model_traits = probe.traits()
        self._mixers = probe.mixers
        self._final_norm = probe.final_norm
        if kv_bits and self.traits.unbatched_because:
            message = f"--kv-bits cannot be used with this model: {self.traits.unbatched_because}"
            raise ServeError(message, Fault.UNSUPPORTED, "model")
        self.caches = KVCacheManager(self.new_caches, PrefixCache(self.traits.needs_snapshots))
        # The modules whose outputs each pass returns.
        self._tapped: dict[int, Any] = {}
        # Passes that await `accept`, and chunks' snapshots that await `publish`, by id and end.
        self._unverified: dict[Batch, ModelOutput] = {}
        self._unpublished: dict[tuple[int, int], dict[int, Snapshot]] = {}

    def attach(self, drafter: Drafter | None) -> None:
        """Run with another drafter, or none. It raises, and has none, if that one fails a trial.

        No sequence may be running, and the prefix cache starts anew.
        """
        self.drafter = None
        self._tapped = {}
        self.traits = self._model_traits
        try:
            if drafter:
                self._tapped = seams.find_layers(self.model.language_model, drafter.hidden_layers)
                self.drafter = drafter
                batch = Batch([[_NO_SEQUENCE]], self.new_caches())
                output = self.forward(batch.model_cache, mx.array([[0, 0]]))
                self.traits = drafter.try_on(batch, output, self.traits)
        except Exception:
            self.drafter = None
            self._tapped = {}
            raise
        self.caches = KVCacheManager(self.new_caches, PrefixCache(self.traits.needs_snapshots))
        if drafter:
            drafter.batches = self.caches.batches

    def new_caches(self) -> list[KVCache]:
        """An empty row's caches: the model's, and its drafter's."""
        is_batched = not self.traits.unbatched_because
        caches = [KVCache(self.model.make_cache(), self._kv_bits, is_batched)]
        if self.drafter:
            caches += self.drafter.new_caches(self._kv_bits)
        return caches

    # The engine's passes.

    def execute(
        self,
        inputs: PassInput,
        tokens: mx.array,
        media: Mapping[int, list[Placement]],
        device_is_idle: bool = False,
        adapters: Mapping[int, Lora] | None = None,
    ) -> ModelOutput:
        """Build a pass. `media` and `adapters` are by sequence."""
        batches, feeds = [], []
        if inputs.decode_ids:
            batch = self.caches.batches[inputs.decode_ids[0]]
            rows_media = [media.get(id, []) for id in batch.ids]
            has_drafts = max(inputs.num_decode_tokens) > 1
            batches.append(batch)
            feeds.append(Feed(batch.model_cache, inputs.num_decode_tokens, rows_media, has_drafts))
        for chunk in inputs.chunks:
            batches.append(self.caches.batches[chunk.id])
            feeds.append(self._prefill_feed(chunk, media.get(chunk.id, [])))
        for batch, feed in zip(batches, feeds, strict=True):
            if adapters:
                feed.adapters = [adapters.get(id) for id in batch.ids]
            for cache in batch.caches:
                cache.shrink_windows(max(feed.num_tokens))
                cache.max_score_bytes = inputs.max_score_bytes

        wanted = _tokens_with_logits(inputs)
        # A hook on the final norm can keep the output head off the tokens that want no logits.
        narrows_head = self._final_norm is not None and 0 < len(wanted) < tokens.size
        with contextlib.ExitStack() as hooks:
            hidden_states = hooks.enter_context(seams.hidden_states(self._tapped))
            if narrows_head:
                hooks.enter_context(seams.logits_only_at(self._final_norm, wanted))
            if wanted and device_is_idle and self.launches_early:
                layers = getattr(self.model.language_model, "layers", [])
                stride = self.optimizer.policy.launch_layers or _LAUNCH_LAYERS
                hooks.enter_context(seams.launched_early(layers[:-1:stride]))
            output = self._forward(feeds, tokens, hidden_states, wanted if narrows_head else None)
        if not wanted:
            # Logits that are dropped while still lazy cost nothing, and nor does the last layer.
            output.logits = mx.zeros((1, 0, self.traits.vocabulary))
        elif not narrows_head and len(wanted) < tokens.size:
            output.logits = output.logits.flatten(0, 1)[mx.array([wanted])]

        if feeds[0].is_rewindable:
            self._unverified[batches[0]] = output
        if self.drafter:
            for batch, feed in zip(batches, feeds, strict=True):
                self.drafter.note(batch, output, feed)
        output.hidden_states = {}
        return output

    def launch_logits(self, inputs: PassInput, output: ModelOutput) -> None:
        """Start a pass before its draws are built, since those have to wait for something."""
        mx.async_eval(output.logits)

    def launch(self, inputs: PassInput, output: ModelOutput, results: Any = ()) -> list[mx.array]:
        """Start a pass, and the lazy results that were made from it.

        Returns a flag for each chunk: whether all that it has added to the caches is finite.
        """
        flags = []
        snapshots = []
        chunk_feeds = output.feeds[len(output.feeds) - len(inputs.chunks) :]
        for chunk, feed in zip(inputs.chunks, chunk_feeds, strict=True):
            batch = self.caches.batches[chunk.id]
            snapshots.append(_snapshots(batch, feed, chunk.snapshots))
            self._unpublished[chunk.id, feed.cache.lengths[0]] = snapshots[-1]
            written = arrays_in([feed.state_after(cut) for cut in feed.cuts])
            for cache in batch.caches:
                written += cache.newest_arrays(chunk.num_tokens)
            flags.append(all_finite(written))
        mx.async_eval(results, self._state_to_evaluate(inputs, output), arrays_in(snapshots), flags)
        return flags

    def accept(self, id: int, kept: list[int]) -> None:
        """Keep this many of the last pass's tokens in each row of a batch, and undo the rest."""
        self.rollback(self._unverified.pop(self.caches.batches[id]), kept)

    def publish(self, id: int, end: int, keys: list[int]) -> None:
        """Share the chunk that ended at this position, under these keys. With none, drop it."""
        self.caches.publish(id, keys, self._unpublished.pop((id, end)))

    def finish_prefill(self) -> None:
        """Call once a pass with chunks has been read, before the next is launched."""
        # A buffer is written in place only once the device has let go of it.
        mx.synchronize()
        if self.traits.score_bytes and mx.get_cache_memory() > _MAX_POOLED_SCORE_BYTES:
            mx.clear_cache()

    def recover(self, error: Exception) -> None:
        """Call after a failed step. If the device itself is gone this raises, ending the worker."""
        self._unverified.clear()
        self._unpublished.clear()
        mx.eval(mx.ones(1) + 1)

    # For the disk cache.

    def compute_cache(self, tokens: list[int]) -> tuple[Span, Snapshot]:
        """The span and the snapshot of a few tokens. The prefix cache does not get them."""
        self.caches.allocate(_NO_SEQUENCE, [])
        batch = self.caches.batches[_NO_SEQUENCE]
        chunk = ChunkInput(_NO_SEQUENCE, len(tokens), 0, [], len(tokens))
        self.execute(PassInput([], [], [chunk], BASE_SCORE_BYTES), mx.array(tokens), {})
        if self.drafter:
            self.drafter.follow_prefill(batch, mx.array([0]), is_last=False)
        computed = sliced(batch.span(0), 0, len(tokens)), batch.snapshot(0)
        mx.eval(arrays_in(computed))
        self.caches.release(_NO_SEQUENCE, [])
        return computed

    def span_layout(self) -> tuple[int, Span]:
        """How many of a span's arrays are the model's own, and the drafter's for one token."""
        num_model_arrays = len(self.new_caches()[0].locate(0)[0].arrays)
        if self.drafter is None:
            return num_model_arrays, []
        return num_model_arrays, self.drafter.empty_slot

    # Passes over any cache. A draft model's runner gets only these calls.

    def forward(self, cache: KVCache, tokens: mx.array, rewindable: bool = False) -> ModelOutput:
        """Build a pass over tokens [rows, width]."""
        feed = Feed.rectangle(cache, tokens.shape[1])
        feed.is_rewindable = rewindable
        with seams.hidden_states(self._tapped) as hidden_states:
            return self._forward([feed], tokens.flatten(), hidden_states)

    def rollback(self, output: ModelOutput, kept: list[int]) -> None:
        """Leave each row of a pass's first feed with only this many of its tokens, at least one."""
        feed = output.feeds[0]
        cache = feed.cache
        if cache.recurrent.layers and kept != feed.num_tokens:
            if output.segmented:
                cache.recurrent.restore(self._replay(output, kept))
                mx.async_eval(cache.other_arrays())
            else:
                cache.recurrent.restore(self._repeat(output, kept))
                mx.async_eval(cache.arrays())
        cache.advance(
            [count - num_fed for count, num_fed in zip(kept, feed.num_tokens, strict=True)]
        )

    def _forward(
        self,
        feeds: list[Feed],
        tokens: mx.array,
        hidden_states: dict[int, mx.array],
        head_tokens: list[int] | None = None,
    ) -> ModelOutput:
        is_plain = is_rectangle(feeds) and feeds[0].num_tokens[0] == 1
        mixers = []
        if not is_plain and not self.traits.unreplayed_because:
            mixers = self._mixers
        initial_state = []
        if feeds[0].is_rewindable and not mixers:
            initial_state = feeds[0].cache.recurrent.state()
        if is_plain:
            handles = self._plain_step_needs_handles(feeds[0].cache)
        else:
            handles = not self.traits.ungrouped_because
        logits, segmented = call_model(self.model, feeds, tokens, handles, mixers, head_tokens)
        return ModelOutput(logits, hidden_states, feeds, tokens, segmented, initial_state)

    def _plain_step_needs_handles(self, cache: KVCache) -> bool:
        """Handles cost Python time in every layer, so a plain step has them only where they pay."""
        if self.traits.ungrouped_because:
            return False
        if cache.group_count > 1 or self._kv_bits:
            return True
        return self.traits.score_bytes > 0 and sum(cache.lengths) >= _MIN_SHARED_KEYS

    def _prefill_feed(self, chunk: ChunkInput, media: list[Placement]) -> Feed:
        batch = self.caches.batches[chunk.id]
        for cache in batch.caches:
            cache.reserve(chunk.room)
        start = batch.model_cache.lengths[0]
        cuts = [at - start for at in chunk.snapshots if at < start + chunk.num_tokens]
        return Feed(batch.model_cache, [chunk.num_tokens], [media], cuts=cuts)

    def _state_to_evaluate(self, inputs: PassInput, output: ModelOutput) -> list[mx.array]:
        """What must be evaluated beside a pass's logits, or it would pile up as a lazy graph.

        For decoding rows, no more than that: the next step is launched while this one is in flight,
        and an evaluation in flight holds its arrays, which prevents a write in place.
        """
        arrays = []
        if inputs.decode_ids:
            feed = output.feeds[0]
            if not self.traits.logits_read_cache:
                arrays += feed.cache.attention_arrays()
            # The logits pull in each segment's state. Joining those would be wasted by a replay.
            if not (feed.is_rewindable and feed.segments):
                arrays += feed.cache.other_arrays()
        for chunk in inputs.chunks:
            for cache in self.caches.batches[chunk.id].caches:
                arrays += cache.arrays()
        return arrays

    def _replay(self, output: ModelOutput, kept: list[int]) -> State:
        """The recurrent state after the kept tokens, from the pass's recorded projections."""
        assert output.segmented
        states = []
        for segment in output.feeds[0].segments:
            counts = kept[segment.block.rows]
            if min(counts) == segment.block.width:
                states.append(segment.after)
            elif self.traits.pads_replay or len(set(counts)) == 1:
                states.append(output.segmented.replay(segment, slice(None), counts))
            else:
                for row, count in enumerate(counts):
                    states.append(output.segmented.replay(segment, slice(row, row + 1), [count]))
        return join_rows(states)

    def _repeat(self, output: ModelOutput, kept: list[int]) -> State:
        """The same by further passes, for a family that cannot replay. Its passes are rectangles.

        They stop at each different number of tokens, so no row is padded.
        """
        feed = output.feeds[0]
        cache, num_rows, width = feed.cache, len(kept), feed.num_tokens[0]
        tokens = output.tokens.reshape(num_rows, width)
        states = {width: cache.recurrent.state()}
        cache.recurrent.restore(output.initial_state)
        for start, stop in itertools.pairwise([0, *sorted(set(kept) - {width})]):
            cache.advance([start - width] * num_rows)
            again = Feed(cache, [stop - start] * num_rows, feed.media, adapters=feed.adapters)
            self._forward([again], tokens[:, start:stop].flatten(), {})
            cache.advance([width - stop] * num_rows)
            states[stop] = cache.recurrent.state()
        rows = [rows_of(states[count], slice(row, row + 1)) for row, count in enumerate(kept)]
        return join_rows(rows)


def _tokens_with_logits(inputs: PassInput) -> list[int]:
    """The places, among a pass's tokens, of those that want logits."""
    end = sum(inputs.num_decode_tokens)
    wanted = list(range(end))
    for chunk in inputs.chunks:
        end += chunk.num_tokens
        wanted += range(end - chunk.num_logits, end)
    return wanted


def _snapshots(batch: Batch, feed: Feed, positions: list[int]) -> dict[int, Snapshot]:
    """A prefilling row's snapshots at these positions, which its last pass has gone through."""
    recurrent = feed.cache.recurrent
    end = feed.cache.lengths[0]
    final_state = recurrent.state()
    states = [feed.state_after(feed.num_tokens[0] - (end - position)) for position in positions]
    snapshots = {}
    for position, state in zip(positions, states, strict=True):
        recurrent.restore(state)
        snapshots[position] = batch.snapshot(0, back=end - position)
    recurrent.restore(final_state)
    return snapshots
