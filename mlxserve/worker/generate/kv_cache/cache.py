"""All the layers' state for a batch of sequences.

What the prefix cache keeps of it comes in two kinds. A *span* is the full-attention keys and
values of a run of tokens, and can be cut anywhere. A *snapshot* is everything else (windows and
recurrent state) at one position, and is good only there: such state cannot be rewound.
"""

import copy
import functools
import itertools
from collections.abc import Sequence
from typing import Any, Protocol, Self

import mlx.core as mx

from mlxserve.worker.arrays import arrays_in, bytes_in
from mlxserve.worker.generate.kv_cache.attention import AttentionLayers
from mlxserve.worker.generate.kv_cache.quantized import QuantizedKVCache
from mlxserve.worker.generate.kv_cache.recurrent import RecurrentLayers
from mlxserve.worker.models.interface import Model, Row
from mlxserve.worker.models.placement import Placement

Span = list[mx.array | None]
Snapshot = list[Any]
# Each row's pictures, clips and sounds.
Media = list[list[Placement]]


class Rows(Protocol):
    """What the prefix cache copies from."""

    def span(self, row: int, start: int, end: int) -> Span: ...

    def snapshot(self, row: int) -> Snapshot: ...


class Cache(Rows, Protocol):
    def forward(self, tokens: mx.array, media: Media | None = None) -> mx.array: ...

    def arrays(self) -> list[mx.array]: ...

    def fill(self, tokens: mx.array, media: Media | None = None) -> None:
        """A pass whose logits are dropped while still lazy, so that the output head never runs."""
        self.forward(tokens, media)
        mx.eval(self.arrays())

    def reserve(self, count: int) -> None: ...

    def restore(self, length: int, spans: list[Span], snapshot: Snapshot | None) -> None: ...


class UnknownCacheError(Exception):
    pass


class BatchCache(Cache):
    """Starts as one empty row."""

    def __init__(self, model: Model, kv_bits: int | None = None) -> None:
        self._model = model
        self.lengths = [0]
        # Windows and recurrent state do not grow with the context, and stay exact.
        quantized = functools.partial(QuantizedKVCache, precision=kv_bits or 0)
        self._full = AttentionLayers(None, quantized) if kv_bits else AttentionLayers(None)
        self._marked: tuple[int, list[mx.array | None]] = 0, []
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
        for layers in self._attention():
            layers.begin(count, offset, blocks)
        logits = self._model.forward(tokens, self._layers, rows)
        self._advance([count] * len(rows))
        return logits

    def reserve(self, count: int) -> None:
        """Room for a whole prompt, so that its chunks do not each move what came before."""
        self._full.reserve(count)

    def mark(self, count: int) -> None:
        """Up to this many of the tokens that follow can be taken back."""
        for layers in self._attention():
            layers.reserve(count)
        self._marked = self.lengths[0], self._recurrent.state()

    def rewind(self, kept: list[int], tokens: mx.array, media: Media | None = None) -> None:
        """Of the tokens since the mark, each row keeps its own number.

        Recurrent state cannot be rewound, so it is computed again from the mark: one pass for each
        different number. No row is padded, so this asks nothing of any family.
        """
        (start, marked), self._marked = self._marked, (0, [])
        fed = self.lengths[0] - start
        if self._recurrent.layers and min(kept) < fed:
            states = {0: marked, fed: self._recurrent.state()}
            self._recurrent.restore(marked)
            self._advance([-fed] * len(kept))
            stops, fed = sorted(set(kept) - states.keys()), 0
            for stop in stops:
                self.forward(tokens[:, fed:stop], media)
                states[fed := stop] = self._recurrent.state()
            self._recurrent.choose([(states[count], row) for row, count in enumerate(kept)])
            mx.eval(self.arrays())
        self._advance([count - fed for count in kept])

    def arrays(self) -> list[mx.array]:
        """Evaluate these with each step, or state that the logits don't use piles up as a graph."""
        return [array for part in self._parts() for array in part.buffers() if array is not None]

    def gather(self, seats: Sequence[tuple[Self, int]]) -> None:
        """Become these rows of these caches, none of them empty. This may be one of them."""
        self.lengths = [source.lengths[row] for source, row in seats]
        for index, part in enumerate(self._parts()):
            part.gather([(source._parts()[index], row) for source, row in seats])

    def span(self, row: int, start: int, end: int) -> Span:
        return self._full.read(row, start, end)

    def snapshot(self, row: int) -> Snapshot:
        return [array for part in self._parts()[1:] for array in part.snapshot(row)]

    @property
    def array_counts(self) -> tuple[int, int]:
        """In a span, and in a snapshot."""
        counts = [len(part.buffers()) for part in self._parts()]
        return counts[0], sum(counts[1:])

    def restore(self, length: int, spans: list[Span], snapshot: Snapshot | None) -> None:
        self.lengths = [length]
        self._full.restore(spans)
        if snapshot is not None:
            remaining = iter(snapshot)
            for layers in self._windows.values():
                layers.restore([list(itertools.islice(remaining, len(layers.buffers())))])
            self._recurrent.restore(list(remaining))

    def full_snapshot_bytes(self) -> int:
        """The size of a snapshot once every window has filled."""
        windows = (size * bytes_in(layers.read(0, 0, 1)) for size, layers in self._windows.items())
        return sum(windows) + bytes_in(self._recurrent.snapshot(0))

    def _advance(self, counts: list[int]) -> None:
        for layers in self._attention():
            layers.advance(counts)
        self.lengths = [sum(pair) for pair in zip(self.lengths, counts, strict=True)]

    def _attention(self) -> list[AttentionLayers]:
        return [self._full, *self._windows.values()]

    def _parts(self) -> list[Any]:
        return [*self._attention(), self._recurrent]


class SoloCache(Cache):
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

    def reserve(self, count: int) -> None:
        """The library's classes grow by themselves."""

    def span(self, row: int, start: int, end: int) -> Span:
        return []

    def snapshot(self, row: int) -> Snapshot:
        return copy.deepcopy(self._layers)

    def restore(self, length: int, spans: list[Span], snapshot: Snapshot | None) -> None:
        assert snapshot is not None
        self._layers, self._length = copy.deepcopy(snapshot), length
