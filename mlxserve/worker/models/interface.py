"""What the engine needs of an adapter."""

from typing import Any, NamedTuple, Protocol

import mlx.core as mx

from mlxserve.worker.models.placement import Placement


class Row(NamedTuple):
    # How many tokens the cache holds before this pass.
    start: int
    media: list[Placement]

    def within(self, count: int) -> list[Placement]:
        """The media that a pass over this many tokens touches."""
        return [each for each in self.media if each.start - count < self.start < each.end]


class Model(Protocol):
    can_batch: bool
    # The adapter gives the model each row's positions. Such a model wants only the longest row's
    # length from its cache, and would wait for the device to read that out of an array.
    supplies_positions: bool

    def make_cache(self) -> list[Any]:
        """The library's own empty caches, one a layer."""

    def trim(self, size: int) -> int:
        """Keep no more than this of encoded pictures, and say how much is kept."""

    def encode_next(self, row: Row, count: int) -> bool:
        """Encode one picture that this pass would need, if any is left, as a step of its own."""

    def forward(self, tokens: mx.array, cache: list[Any], rows: list[Row]) -> mx.array:
        """Lazy logits [rows, count, vocabulary] for tokens [rows, count]."""
