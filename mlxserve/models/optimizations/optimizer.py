"""Puts a model's optimizations in use, each once it has given the same results as without it."""

import contextlib
import logging
from collections.abc import Iterator

import mlx.core as mx

from mlxserve.models.arrays import agree
from mlxserve.models.interface import Model
from mlxserve.models.optimizations.chunk_size import ChunkSize
from mlxserve.models.optimizations.command_buffers import CommandBuffers
from mlxserve.models.optimizations.compiled_blocks import CompiledBlocks
from mlxserve.models.optimizations.dense_product import DenseProduct
from mlxserve.models.optimizations.early_launch import EarlyLaunch
from mlxserve.models.optimizations.forced_attention import ForcedAttention
from mlxserve.models.optimizations.gate_up import FusedExperts, FusedMLP
from mlxserve.models.optimizations.gated_delta import GatedDeltaKernel
from mlxserve.models.optimizations.optimization import Optimization, PassPolicy
from mlxserve.protocol.errors import describe
from mlxserve.protocol.tuning import OFF, Choices

log = logging.getLogger(__name__)

# They are applied and tuned in this order. Compiling comes after all that it would trace, and
# command buffers come last, since each of their trials is a new process.
OPTIMIZATIONS: list[type[Optimization]] = [
    DenseProduct,
    FusedExperts,
    FusedMLP,
    GatedDeltaKernel,
    ForcedAttention,
    CompiledBlocks,
    ChunkSize,
    EarlyLaunch,
    CommandBuffers,
]


class Optimizer:
    """One model's optimizations. Some replace functions of MLX, for the whole process."""

    def __init__(self, model: Model) -> None:
        self.policy = PassPolicy()
        self.optimizations = [kind(model, self.policy) for kind in OPTIMIZATIONS]
        # By name: what each that is in use does, and why one that was chosen is not.
        self.in_use: dict[str, str] = {}
        self.rejected: dict[str, str] = {}
        self._choices: Choices | None = None
        self._applied = contextlib.ExitStack()
        self._checked: set[tuple[str, int]] = set()

    def use(self, choices: Choices | None) -> None:
        """Run with these choices, and the defaults for the rest. With None, run unchanged."""
        self._applied.close()
        self._choices, self.in_use, self.rejected = choices, {}, {}
        if choices is None:
            return
        for optimization in self.optimizations:
            name = optimization.name
            choice = choices.get(name, optimization.default)
            try:
                if choice != OFF and not optimization.why_not():
                    self._apply(optimization, choice)
                    self.in_use[name] = optimization.describe(choice)
            except Exception as error:
                self.rejected[name] = describe(error, 160).partition(": ")[2]
                log.warning("The optimization %s is not used: %s", name, self.rejected[name])

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Run the unchanged model for a while."""
        choices = self._choices
        self.use(None)
        try:
            yield
        finally:
            self.use(choices)

    def _apply(self, optimization: Optimization, choice: int) -> None:
        if (optimization.name, choice) not in self._checked:
            expected = optimization.sample(choice)
            mx.eval(expected)
            with optimization.applied(choice):
                pairs = zip(expected, optimization.sample(choice), strict=True)
                if not all(agree(*pair) for pair in pairs):
                    raise ValueError("its results differ from the unchanged model's")
            self._checked.add((optimization.name, choice))
        self._applied.enter_context(optimization.applied(choice))
