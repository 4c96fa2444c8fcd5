"""Larger command buffers: Metal is given more work at a time.

MLX submits a buffer after about 40 operations, or once their inputs add up to about 40 MB, which a
single product over a layer's experts exceeds. A larger one also keeps more temporaries alive.

MLX reads its limits from the environment when it starts. So the front sets them for the worker
that it starts (`protocol/tuning.py`), and all that is left to do here is to see that it did.
"""

import contextlib
import os

import mlx.core as mx

from mlxserve.models.optimizations.optimization import Optimization, model_workloads
from mlxserve.protocol.tuning import COMMAND_BUFFERS, Workload, environment_for

_MEGABYTES = (400, 2000)


class CommandBuffers(Optimization):
    """The choice is a buffer's size in megabytes."""

    name = COMMAND_BUFFERS

    def why_not(self) -> str | None:
        return None if mx.default_device() == mx.gpu else "only Metal has command buffers"

    def candidates(self, workloads: list[Workload]) -> dict[int, list[Workload]]:
        return dict.fromkeys(_MEGABYTES, model_workloads(workloads))

    def describe(self, choice: int) -> str:
        return f"command buffers of {choice:,} MB"

    def applied(self, choice: int) -> contextlib.nullcontext[None]:
        for name, value in environment_for({self.name: choice}).items():
            if os.environ.get(name) != value:
                raise ValueError(f"this process was started with another {name}")
        return contextlib.nullcontext()
