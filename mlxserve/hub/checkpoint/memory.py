"""The one estimate of a model's memory and its context, for the listings and the workers alike."""

from dataclasses import dataclass, replace

from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.footprint import CacheShape, fitting_context, footprint
from mlxserve.settings.declared import Settings

# On a CPU, weights are converted to float32 if they then take at most this share of the limit.
_FLOAT32_SHARE = 0.6
# For a text model that states no context anywhere, as recurrent ones may not.
_FALLBACK_CONTEXT = 32768


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory that a model takes: its weights once, and its caches for each sequence."""

    weight_bytes: int
    # The model's cache, and then its drafter's.
    caches: tuple[CacheShape, ...]
    # Whether the weights are converted to float32 as they load.
    float32: bool = False
    kv_bits: int | None = None
    # This machine's part of each cache, which is less than 1 for a sharded model.
    cache_share: float = 1

    def plus(self, weight_bytes: int, *caches: CacheShape) -> "MemoryEstimate":
        """This estimate with an adapter's weights added, or a drafter's weights and cache."""
        total = self.weight_bytes + weight_bytes
        return replace(self, weight_bytes=total, caches=self.caches + caches)

    @property
    def load_bytes(self) -> int:
        """The memory that must be free for the model to load."""
        return footprint(self.weight_bytes)

    @property
    def token_bytes(self) -> float:
        """The KV cache that one token takes."""
        sizes = [cache.token_bytes(self._itemsize, self.kv_bits) for cache in self.caches]
        return self.cache_share * sum(sizes)

    def fitting_context(self, memory_limit: int) -> int | None:
        """The longest sequence that fits when the model is alone. None if any length does."""
        sizes = [cache.fixed_bytes(self._itemsize) for cache in self.caches]
        fixed_bytes = self.cache_share * sum(sizes)
        return fitting_context(memory_limit, self.weight_bytes, self.token_bytes, fixed_bytes)

    @property
    def _itemsize(self) -> int:
        return 4 if self.float32 else 2


def estimate_memory(
    checkpoint: Checkpoint,
    settings: Settings,
    on_cpu: bool = False,
    weight_share: float = 1,
    cache_share: float = 1,
) -> MemoryEstimate:
    """Estimate a checkpoint's memory with these settings, without a drafter or an adapter.

    Only a worker can ask MLX for its device, so the front estimates for a GPU. The shares are this
    machine's part of a sharded model.
    """
    float32_bytes = int(checkpoint.float32_bytes * weight_share)
    float32 = settings.dtype == "float32"
    if settings.dtype == "auto" and on_cpu:
        # On a CPU only float32 reaches BLAS, which is tens of times faster than other types.
        float32 = float32_bytes <= settings.memory_bytes * _FLOAT32_SHARE
    weight_bytes = float32_bytes if float32 else int(checkpoint.stored_bytes * weight_share)
    kv_bits = settings.kv_bits if checkpoint.task == "chat" else None
    return MemoryEstimate(weight_bytes, (checkpoint.cache_shape,), float32, kv_bits, cache_share)


def usable_context(checkpoint: Checkpoint, settings: Settings, fitting: int | None = None) -> int:
    """The most tokens in one sequence: the least that its training, settings and memory allow.

    `fitting` is the longest context that there is memory for.
    """
    stated = [limit for limit in (checkpoint.context_length, settings.context_length) if limit]
    wanted = min(stated, default=_FALLBACK_CONTEXT)
    return min(wanted, fitting or wanted)
