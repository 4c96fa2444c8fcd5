"""Another limit on a prefill chunk. The scheduler still bounds a chunk by time and by memory.

A longer one reads the weights less often, and gives each expert more tokens. A shorter one has
smaller activations.
"""

from contextlib import AbstractContextManager

from mlxserve.models.optimizations.optimization import Optimization, replaced
from mlxserve.protocol.tuning import Workload

# The engine's own limit is 2,048.
_SIZES = (512, 1024, 4096)


class ChunkSize(Optimization):
    """The choice is the most tokens in a chunk."""

    name = "chunk_size"

    def why_not(self) -> str | None:
        return None

    def candidates(self, workloads: list[Workload]) -> dict[int, list[Workload]]:
        (long,) = (workload for workload in workloads if workload.kind == "long_prefill")
        # That prompt takes about two chunks' time, so a limit above half of it is never reached.
        return {size: [long] for size in _SIZES if size <= long.tokens // 2}

    def describe(self, choice: int) -> str:
        return f"prefill chunks of up to {choice:,} tokens"

    def applied(self, choice: int) -> AbstractContextManager[None]:
        return replaced(self.policy, "max_chunk_tokens", choice)
