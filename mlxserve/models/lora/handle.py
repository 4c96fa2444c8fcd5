"""What a sequence knows of its adapter. The scheduler imports this module, and holds no arrays."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mlxserve.hub.checkpoint.adapter import Adapter


@dataclass(eq=False)
class Lora:
    """One version of an adapter's files, loaded or not."""

    files: Adapter
    # A hash of what its files hold. Whatever is cached for it is keyed by this.
    key: str
    # Its memory, which is an estimate until it has been loaded.
    size: int
    # While it is loaded, the model's `Stack`, which holds its arrays.
    stack: Any = None
    # These two are found out as it loads. It cannot share a pass with rows that lack it if it
    # changes a layer whose input is not a line for each token.
    can_mix: bool = True
    changes_encoders: bool = False
    # Set once its folder holds a newer version, which new requests get.
    is_superseded: bool = False

    @property
    def is_loaded(self) -> bool:
        return self.stack is not None


def total_size(adapters: Iterable[Lora | None]) -> int:
    """The memory of these adapters, each counted once."""
    return sum(adapter.size for adapter in set(adapters) if adapter)
