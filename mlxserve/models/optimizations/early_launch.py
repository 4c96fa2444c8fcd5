"""How early an idle device is started on a pass that Python is still building.

A step with drafts cannot be built before the last one is read, so the device waits for Python.
Launching the graph in parts shortens that wait, and each launch costs a command buffer.
"""

from contextlib import AbstractContextManager

import mlx.core as mx

from mlxserve.models.optimizations.optimization import Optimization, decoder_layers, replaced
from mlxserve.protocol.tuning import Workload

# The engine's own is every fourth.
_LAYERS = (1, 12)


class EarlyLaunch(Optimization):
    """The choice is the number of layers in each part, after the first layer."""

    name = "early_launch"

    def why_not(self) -> str | None:
        if mx.default_device() == mx.cpu:
            return "a CPU has only the cores that Python is using too"
        return None if decoder_layers(self.model) else "its layers cannot be found"

    def candidates(self, workloads: list[Workload]) -> dict[int, list[Workload]]:
        idle = [work for work in workloads if work.kind in ("drafts", "short_prefill")]
        return dict.fromkeys((*_LAYERS, len(decoder_layers(self.model))), idle)

    def describe(self, choice: int) -> str:
        if choice == 1:
            return "a launch after every layer"
        if choice >= len(decoder_layers(self.model)):
            return "a launch after the first layer, and then the rest"
        return f"a launch after every {choice} layers"

    def applied(self, choice: int) -> AbstractContextManager[None]:
        return replaced(self.policy, "launch_layers", choice)
