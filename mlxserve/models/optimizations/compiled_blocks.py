"""`mx.compile` of each layer's MLP or mixture of experts, for the narrow passes of decoding.

It fuses the elementwise work between their products, and spares Python the building of their
graphs. A block is traced once for each shape of its input, which a prefill would seldom repeat.
"""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import mlx.core as mx

from mlxserve.models import seams
from mlxserve.models.arrays import arrays_in
from mlxserve.models.lora import adapted
from mlxserve.models.optimizations.optimization import (
    ON,
    Optimization,
    build_pass,
    decoder_layers,
    noise,
)
from mlxserve.protocol.tuning import Workload

_MAX_TOKENS = 16


class CompiledBlocks(Optimization):
    name = "compiled_blocks"

    @functools.cached_property
    def _blocks(self) -> list[tuple[Any, mx.array]]:
        """The layers' parts that hold layers and get no cache, each with an input like its own."""
        found = {}

        def note(module: Any, call: Callable[..., Any], arguments: Any, options: Any) -> Any:
            if _takes_one_array(arguments, options):
                found[id(module)] = module, noise(arguments[0].shape, arguments[0].dtype)
            return call(*arguments, **options)

        parts = [part for layer in decoder_layers(self.model) for part in layer.values()]
        blocks = [part for part in parts if callable(part) and len(part.modules()) > 1]
        with seams.hooked(blocks, note):
            build_pass(self.model, 2)
        return list(found.values())

    def why_not(self) -> str | None:
        return None if self._blocks else "its layers have no MLP that can be compiled by itself"

    def candidates(self, workloads: list[Workload]) -> dict[int, list[Workload]]:
        return {ON: [work for work in workloads if work.kind in ("decode", "drafts")]}

    def describe(self, choice: int) -> str:
        return f"compiled MLPs in passes of up to {_MAX_TOKENS} tokens"

    def applied(self, choice: int) -> AbstractContextManager[None]:
        # The weights are constants of a compiled graph, which copies none of them.
        compiled: dict[int, Callable[..., Any]] = {}

        def run(module: Any, call: Callable[..., Any], arguments: Any, options: Any) -> Any:
            # A compiled graph would keep the adapters of the pass that it was traced in.
            if adapted.current() or not _takes_one_array(arguments, options):
                return call(*arguments, **options)
            if math.prod(arguments[0].shape[:-1]) > _MAX_TOKENS:
                return call(*arguments)
            if id(module) not in compiled:
                compiled[id(module)] = mx.compile(call)
            return compiled[id(module)](*arguments)

        return seams.hooked([block for block, _ in self._blocks], run)

    def sample(self, choice: int) -> list[mx.array]:
        one_of_each = {seams.own_class(block): (block, inputs) for block, inputs in self._blocks}
        return arrays_in([block(inputs) for block, inputs in one_of_each.values()])


def _takes_one_array(arguments: Any, options: Any) -> bool:
    return len(arguments) == 1 and not options and isinstance(arguments[0], mx.array)
