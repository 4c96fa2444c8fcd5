"""All the layers' state for a batch of sequences.

What the prefix cache keeps of it comes in two kinds. A *span* is the full-attention keys and
values of a run of tokens, and can be cut anywhere. A *snapshot* is everything else (windows and
recurrent state) at one position, and is good only there: such state cannot be rewound.
"""

import copy
from collections.abc import Sequence
from typing import Any, Self

import mlx.core as mx

from mlxserve.worker.engine.attention import AttentionLayers, join
from mlxserve.worker.engine.model import Model, Row
from mlxserve.worker.engine.sequence import Placement
from mlxserve.worker.engine.state import RecurrentLayers, arrays_in, bytes_in

Span = list[mx.array | None]
Snapshot = list[Any]
# Each row's pictures and clips.
Media = list[list[Placement]]


class UnknownCacheError(Exception):
    pass


class BatchCache:
    """Starts as one empty row."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.lengths = [0]
        self._full = AttentionLayers(None)
        self._windows: dict[int, AttentionLayers] = {}
        self._recurrent = RecurrentLayers()
        self._layers = [self._adopt(layer) for layer in model.make_cache()]

    def _adopt(self, layer: Any) -> Any:
        # By name, because each model library has its own copy of these classes.
        match type(layer).__name__:
            case "KVCache":
                return self._full.add_layer()
            case "RotatingKVCache" if not layer.keep:
                size = layer.max_size
                return self._windows.setdefault(size, AttentionLayers(size)).add_layer()
            case "ArraysCache":
                self._recurrent.layers.append(layer)
            case "CacheList":
                layer.caches = tuple(self._adopt(inner) for inner in layer.caches)
            case name:
                raise UnknownCacheError(f"its layers use a cache of their own kind ({name})")
        return layer

    @property
    def needs_snapshots(self) -> bool:
        return bool(self._windows or self._recurrent.layers)

    def forward(self, tokens: mx.array, media: Media | None = None) -> mx.array:
        count = tokens.shape[1]
        rows = list(map(Row, self.lengths, media or [[]] * len(self.lengths)))
        # Only prefill reaches a picture's tokens, and it has one row.
        whole = [each for each in rows[0].within(count) if each.whole]
        blocks = [(each.start - rows[0].start, each.end - rows[0].start) for each in whole]
        plain = len(rows) == 1 or self._model.supplies_positions
        offset = max(self.lengths) if plain else mx.array(self.lengths)
        attention = [self._full, *self._windows.values()]
        for layers in attention:
            layers.begin(count, offset, blocks)
        logits = self._model.forward(tokens, self._layers, rows)
        for layers in attention:
            layers.advance(count)
        self.lengths = [length + count for length in self.lengths]
        return logits

    def arrays(self) -> list[mx.array]:
        """Evaluate these with each step, or state that the logits don't use piles up as a graph."""
        return [array for part in self._parts() for array in part.buffers() if array is not None]

    def gather(self, sources: Sequence[tuple[Self, Sequence[int]]]) -> None:
        """Become these rows of these caches, none of them empty."""
        self.lengths = [source.lengths[row] for source, rows in sources for row in rows]
        for index, part in enumerate(self._parts()):
            part.gather([(source._parts()[index], rows) for source, rows in sources])

    def span(self, row: int, start: int, end: int) -> Span:
        return self._full.read(row, start, end)

    def snapshot(self, row: int) -> Snapshot:
        return [part.snapshot(row) for part in self._parts()[1:]]

    def restore(self, length: int, spans: list[Span], snapshot: Snapshot | None) -> None:
        self.lengths = [length]
        self._full.restore([join(each, axis=2) for each in zip(*spans, strict=True)])
        if snapshot is not None:
            for part, saved in zip(self._parts()[1:], snapshot, strict=True):
                part.restore(saved)

    def full_snapshot_bytes(self) -> int:
        """The size of a snapshot once every window has filled."""
        windows = (size * bytes_in(layers.read(0, 0, 1)) for size, layers in self._windows.items())
        return sum(windows) + bytes_in(self._recurrent.snapshot(0))

    def _parts(self) -> list[Any]:
        return [self._full, *self._windows.values(), self._recurrent]


class SoloCache:
    """One row on the library's own cache classes, for a family that cannot batch on ours."""

    needs_snapshots = True

    def __init__(self, model: Model) -> None:
        self._model = model
        self._layers = model.make_cache()
        self._length = 0

    def forward(self, tokens: mx.array, media: Media | None = None) -> mx.array:
        row = Row(self._length, media[0] if media else [])
        self._length += tokens.shape[1]
        return self._model.forward(tokens, self._layers, [row])

    def arrays(self) -> list[mx.array]:
        return arrays_in(self._layers)

    def span(self, row: int, start: int, end: int) -> Span:
        return []

    def snapshot(self, row: int) -> Snapshot:
        return copy.deepcopy(self._layers)

    def restore(self, length: int, spans: list[Span], snapshot: Snapshot | None) -> None:
        assert snapshot is not None
        self._layers, self._length = copy.deepcopy(snapshot), length


Cache = BatchCache | SoloCache
