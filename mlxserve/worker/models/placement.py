"""Where a picture, a clip or a sound lies in a prompt."""

import hashlib
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class Placement:
    """A picture, a clip or a sound in a prompt, from its first placeholder token to its last."""

    start: int
    end: int
    # Placeholders are the same for every picture. In the prefix cache this, which comes from the
    # content and is no token's id, stands for each of them.
    key: int
    # Its tokens all attend to one another, so no forward pass may end among them.
    whole: bool
    # For the model's adapter: how it lies in the prompt, and what to encode it from.
    shape: Any
    supply: Any
    supply_bytes: int = 0


def key_for(content: str) -> int:
    """Negative, so that it is no token's id, and of 64 bits, as the disk cache keeps it."""
    return -1 - (int.from_bytes(hashlib.sha256(content.encode()).digest()[:8]) >> 1)
