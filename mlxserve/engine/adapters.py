"""The LoRA adapters that are in memory. `adapter_loader.py` decides which those are."""

import math
import time
from collections.abc import Collection, Generator
from functools import cached_property

import mlx.core as mx

from mlxserve.engine.sequence import Sequence
from mlxserve.models.interface import Model
from mlxserve.models.lora.handle import Lora, total_size
from mlxserve.models.lora.loading import load
from mlxserve.models.lora.stack import Stack, Updates
from mlxserve.models.lora.targets import Targets


class AdapterCache:
    """The loaded adapters of one model, and the one that is being loaded."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._stack = Stack()
        # The least recently used comes first.
        self.loaded: list[Lora] = []
        self.loading: Lora | None = None
        self._work: Generator[None, None, Updates] | None = None

    @cached_property
    def _targets(self) -> Targets:
        return Targets.of(self._model)

    def begin(self, adapter: Lora | None) -> None:
        """Make this the one that is being loaded. What was read of another is dropped."""
        if adapter is not self.loading:
            self.loading = adapter
            self._work = load(adapter, self._model, self._targets) if adapter else None

    def advance(self, seconds: float) -> None:
        """Go on loading for about this long. It raises if the adapter cannot be used."""
        assert self.loading and self._work
        # Its first evaluation would wait for the pass in flight, which may be longer than all this.
        mx.synchronize()
        deadline = time.perf_counter() + seconds
        try:
            next(self._work)
            while time.perf_counter() < deadline:
                next(self._work)
        except StopIteration as finished:
            self._stack.add(self.loading, finished.value)
            self.loaded.append(self.loading)
            self.begin(None)
        except Exception:
            self.begin(None)
            raise

    def require(self, adapter: Lora) -> None:
        """Load an adapter whole, if it is not loaded."""
        if not adapter.is_loaded:
            self.begin(adapter)
            self.advance(math.inf)

    def bytes_beside(self, running: list[Sequence]) -> int:
        """The memory of the adapters that none of these sequences counts as its own."""
        if not self.loaded and not self.loading:
            return 0
        return total_size({*self.loaded, self.loading} - {seq.adapter for seq in running})

    def trim(
        self, in_use: Collection[Lora | None], awaited: Collection[Lora | None], max_idle_bytes: int
    ) -> None:
        """Drop idle adapters: those that nothing can ask for again, and then the stalest.

        `awaited` are those of the sequences that wait. They go last.
        """
        self.loaded.sort(key=lambda adapter: (adapter in in_use, adapter in awaited))
        idle = [adapter for adapter in self.loaded if adapter not in in_use]
        kept = [adapter for adapter in idle if adapter in awaited or not adapter.is_superseded]
        while total_size(kept) > max_idle_bytes:
            kept.pop(0)
        dropped = [adapter for adapter in idle if adapter not in kept]
        if dropped:
            self.loaded = [adapter for adapter in self.loaded if adapter not in dropped]
            self._stack.remove(dropped)
