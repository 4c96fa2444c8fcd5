"""One model's KV cache for a batch of sequences. It only stores: `runner.py` runs the model.

What the prefix cache keeps of a row comes in two kinds. A *span* is the full-attention keys and
values of a run of tokens, and can be cut anywhere. A *snapshot* is everything else (sliding windows
and recurrent state) at one position, and is good only there: such state cannot be rewound.
"""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlxserve.engine.kv_cache.attention import AttentionLayers, BatchKVCache
from mlxserve.engine.kv_cache.buffers import Arrays, KVBuffers, sliced
from mlxserve.engine.kv_cache.recurrent import RecurrentLayers
from mlxserve.engine.traits import BASE_SCORE_BYTES
from mlxserve.models.arrays import arrays_in
from mlxserve.models.recurrence import join_rows

Span = Arrays
# Arrays too, except for a model that runs on the library's own cache objects.
Snapshot = list[Any]


class UnknownCacheError(Exception):
    """A model asks for a kind of cache that cannot be batched."""


class CacheRow(NamedTuple):
    """One row of a cache."""

    cache: "KVCache"
    row: int


class GroupSource(NamedTuple):
    """Where the rows of a new group come from."""

    rows: list[CacheRow]
    # A row whose group's buffers are free to be taken over, if there is one.
    host: CacheRow | None = None


class KVCache:
    """The state of all layers. It starts as one empty row."""

    def __init__(self, layers: list[Any], kv_bits: int | None = None, batched: bool = True) -> None:
        """`layers` are the library's empty caches. If not `batched`, they are used as they are."""
        self.lengths = [0]
        self.recurrent = RecurrentLayers()
        # What unfused attention's scores may take in its next pass.
        self.max_score_bytes = BASE_SCORE_BYTES
        self._batched = batched
        # By window, full attention first. Windows do not grow with the context, and stay exact.
        self.attention: dict[int | None, AttentionLayers] = {None: AttentionLayers(None, kv_bits)}
        # What the model is given.
        self.layers = list(map(self._replace, layers)) if batched else layers

    def _replace(self, layer: Any) -> Any:
        # By name, because each model library has its own copy of these classes.
        match type(layer).__name__:
            case "KVCache":
                return self.attention[None].add_layer()
            case "RotatingKVCache" if not layer.keep:
                size = layer.max_size
                return self.attention.setdefault(size, AttentionLayers(size)).add_layer()
            case "ArraysCache":
                self.recurrent.layers.append(layer)
            case "CacheList":
                layer.caches = tuple(map(self._replace, layer.caches))
            case name:
                raise UnknownCacheError(f"its layers use a cache of their own kind ({name})")
        return layer

    @property
    def needs_snapshots(self) -> bool:
        return bool(self.windows or self.recurrent.layers or not self._batched)

    @property
    def windows(self) -> list[int]:
        return [size for size in self.attention if size]

    @property
    def group_count(self) -> int:
        return len(self.attention[None].groups)

    @property
    def written_layers(self) -> int:
        """How many attention layers hold keys and values of their own."""
        count = 0
        for layers in self.attention.values():
            count += len(arrays_in(layers.groups[0].arrays)) // layers.arrays_per_layer
        return count

    def last_layer(self, sliding: bool) -> BatchKVCache:
        """The last layer with a sliding window, or with full attention."""
        layers = (layer for layer in reversed(self.layers) if isinstance(layer, BatchKVCache))
        return next(layer for layer in layers if layer.has_window == sliding)

    def advance(self, counts: list[int]) -> None:
        """Count tokens as written, by row. Negative counts rewind all but recurrent state."""
        self.lengths = [length + count for length, count in zip(self.lengths, counts, strict=True)]
        for layers in self.attention.values():
            remaining = iter(counts)
            for group in layers.groups:
                group.advance(list(itertools.islice(remaining, len(group.layout.lengths))))

    def reserve(self, count: int, windows: bool = False) -> None:
        """Make room for the tokens of several passes, so that those passes move nothing."""
        for layers in self.attention.values():
            if layers.window and not windows:
                continue
            for group in layers.groups:
                group.reserve(count)

    def shrink_windows(self, count: int) -> None:
        """Give back the room that a prefill chunk took, if the next pass adds only this many."""
        for size in self.windows:
            for group in self.attention[size].groups:
                group.shrink(count)

    def newest_arrays(self, count: int) -> list[mx.array]:
        """Views of all that a single row's last pass, of this many tokens, has written."""
        arrays = self.other_arrays()
        for layers in self.attention.values():
            (group,) = layers.groups
            end = group.layout.lengths[0]
            arrays += arrays_in(sliced(group.arrays, end - count, end))
        return arrays

    def attention_arrays(self) -> list[mx.array]:
        return arrays_in([g.arrays for layers in self.attention.values() for g in layers.groups])

    def other_arrays(self) -> list[mx.array]:
        """Recurrent state, or all that is in the library's own caches."""
        return arrays_in(self.recurrent.state() if self._batched else self.layers)

    def arrays(self) -> list[mx.array]:
        return self.attention_arrays() + self.other_arrays()

    def gather(self, groups: Sequence[GroupSource]) -> None:
        """Make this new cache a batch of other caches' rows, none of them empty."""
        rows = [origin for group in groups for origin in group.rows]
        self.lengths = [source.lengths[row] for source, row in rows]
        self.recurrent.restore(join_rows([source.recurrent.row(row) for source, row in rows]))
        for window, layers in self.attention.items():
            # Rows are looked up first, since a host's rows change as it gathers.
            origins = []
            layers.groups = []
            for group in groups:
                origins.append([source.locate(row, window) for source, row in group.rows])
                if group.host:
                    buffers, _ = group.host.cache.locate(group.host.row, window)
                else:
                    buffers = KVBuffers(window)
                layers.groups.append(buffers)
            # New buffers go first: they may take a row out of a host's.
            for index in sorted(range(len(groups)), key=lambda at: groups[at].host is not None):
                layers.groups[index].gather(origins[index])

    def locate(self, row: int, window: int | None = None) -> tuple[KVBuffers, int]:
        """A row's group of buffers, and its row among those."""
        for group in self.attention[window].groups:
            if row < len(group.layout.lengths):
                return group, row
            row -= len(group.layout.lengths)
        raise IndexError(row)

    def snapshot(self, row: int, back: int = 0) -> Snapshot:
        """A row's windows as they were `back` tokens ago, and its recurrent state as it is."""
        if not self._batched:
            return copy.deepcopy(self.layers)
        windows = []
        for size in self.windows:
            buffers, row_in_group = self.locate(row, size)
            windows += buffers.snapshot(row_in_group, back)
        return windows + self.recurrent.snapshot(row)

    def restore(self, length: int, buffers: Span, snapshot: Snapshot) -> tuple[Span, Snapshot]:
        """Hold one row of this many tokens, whose arrays are at the front of these lists.

        Returns the rest of both lists, which is a drafter's. The buffers are not copied: they are
        this cache's from now on.
        """
        self.lengths = [length]
        if not self._batched:
            self.layers = copy.deepcopy(snapshot)
            return [], []
        full_attention, _ = self.locate(0)
        num_span_arrays = len(full_attention.arrays)
        full_attention.install(buffers[:num_span_arrays], length)
        for size in self.windows:
            window, _ = self.locate(0, size)
            count = len(window.arrays)
            # With no slot to spare, they are copied before the first write.
            window.install(snapshot[:count], min(length, size - 1))
            snapshot = snapshot[count:]
        count = len(self.recurrent.state())
        self.recurrent.restore(snapshot[:count])
        return buffers[num_span_arrays:], snapshot[count:]
