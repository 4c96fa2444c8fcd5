"""What the model runner needs of an adapter over a model library."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import mlx.core as mx

from mlxserve.models.placement import Placement

if TYPE_CHECKING:
    from mlxserve.models.lora.handle import Lora


class Row(NamedTuple):
    """One sequence's part in a forward pass."""

    # How many tokens the cache holds before this pass, and how many the pass adds.
    start: int
    num_tokens: int
    media: list[Placement]
    adapter: "Lora | None" = None

    def media_in_pass(self) -> list[Placement]:
        """The media that its tokens in this pass touch."""
        end = self.start + self.num_tokens
        return [item for item in self.media if item.start < end and self.start < item.end]


class Model(Protocol):
    """A language model, with the encoders of its media if it has any."""

    # The library's module that holds the decoder layers, for `seams.py`.
    language_model: Any
    can_batch: bool
    # Whether the adapter gives the model each row's positions. Such a model wants only the longest
    # row's length from its cache, and would wait for the device to read that out of an array.
    supplies_positions: bool

    def make_cache(self) -> list[Any]:
        """The library's own empty caches, one for each layer."""

    def trim_encoder_cache(self, size: int) -> int:
        """Keep no more than this many bytes of encoded media. Returns how many are kept."""

    def encode_media(self, row: Row, seconds: float) -> bool:
        """Work for about this long on the media that a row needs. False if none was left to do."""

    def forward(self, tokens: mx.array, cache: list[Any], rows: list[Row]) -> mx.array:
        """Lazy logits for each token. `tokens` holds the rows' in turn, as `packing.py` says."""
