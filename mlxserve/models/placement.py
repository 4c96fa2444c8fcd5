"""A picture, a clip or a sound in a prompt: where it lies, and what it is encoded from."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

# The scheduler imports this module, and holds no arrays.
if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# What a processor gives: `input_ids`, `pixel_values` and whatever else its family needs.
Inputs = dict[str, Any]


@dataclass(eq=False)
class MediaLayout:
    """How one item's placeholder tokens lie. It is small, so it outlives the item's features."""

    # Placeholders are the same for every picture. In the prefix cache this, which comes from the
    # content and is no token's id, stands for each of them.
    key: int
    # What its marker expands to.
    text: str
    # Where its placeholders are, counted from the first.
    slots: "NDArray[np.int64]"
    # With M-RoPE, once it is encoded: its positions [3, length], from 0, and how far it moves those
    # of the tokens after it.
    positions: "NDArray[np.int32] | None" = None
    shift: int = 0

    @property
    def length(self) -> int:
        return int(self.slots[-1]) + 1


@dataclass(eq=False)
class EncoderInputs:
    """What one item is encoded from, and its features while a prefill needs them."""

    process: Callable[[], Inputs]
    # Of the pixels or samples, which are kept in case the sequence is preempted and recomputed.
    size: int
    processed: Inputs | None = None
    features: Any = None

    def get(self) -> Inputs:
        if self.processed is None:
            self.processed = self.process()
        return self.processed

    def release(self) -> None:
        self.processed = self.features = None


@dataclass(eq=False)
class Placement:
    """An item in one prompt, from its first placeholder token to its last."""

    start: int
    end: int
    # Whether its tokens all attend to one another. Then no forward pass may end among them.
    bidirectional: bool
    layout: MediaLayout
    inputs: EncoderInputs


def key_for(content: str) -> int:
    """A prefix cache key for some content. It is negative, so no token's id, and fits 64 bits."""
    return -1 - (int.from_bytes(hashlib.sha256(content.encode()).digest()[:8]) >> 1)
