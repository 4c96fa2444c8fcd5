"""The protocol of an optimization: a change to how a model runs that leaves its results the same.

Most win on one chip and lose on another, so they are off until `mlxserve tune` has measured them.
To add one, write a file beside this one, and list its class in `optimizer.py`.
"""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import mlx.core as mx

from mlxserve.models.interface import Model, Row
from mlxserve.protocol.tuning import OFF, Workload

ON = 1


@dataclass
class PassPolicy:
    """How the engine sizes and launches its passes. None leaves that to the engine."""

    max_chunk_tokens: int | None = None
    # After how many layers each part of a pass is launched, while the device is idle.
    launch_layers: int | None = None


class Optimization(Protocol):
    """One optimization of one loaded model. It may keep no second copy of any weight.

    A *choice* is a number that says how it is used, such as a threshold, or else `OFF`.
    """

    name: ClassVar[str]
    # Only one that cannot lose is on by default.
    default: ClassVar[int] = OFF
    # Whether each candidate goes further than the one before, and is tried only if that one won.
    goes_by_steps: ClassVar[bool] = False

    model: Model
    policy: PassPolicy

    def __init__(self, model: Model, policy: PassPolicy) -> None:
        self.model = model
        self.policy = policy

    @abstractmethod
    def why_not(self) -> str | None:
        """Why it does not apply to this model on this device, or None if it does."""

    @abstractmethod
    def candidates(self, workloads: list[Workload]) -> dict[int, list[Workload]]:
        """The choices that are worth timing, each with the workloads that it changes."""

    @abstractmethod
    def describe(self, choice: int) -> str:
        """What a choice does, in a few words."""

    @abstractmethod
    def applied(self, choice: int) -> AbstractContextManager[object]:
        """Have it in effect for the length of a block."""

    def sample(self, choice: int) -> list[mx.array]:
        """Run the part of the model that it changes, on inputs that are the same each time.

        The results with and without it are compared. One that changes no arithmetic has none.
        """
        return []


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    """Set an attribute for a while, such as a function that a library looks up at each call."""
    outer = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, outer)


def model_workloads(workloads: list[Workload]) -> list[Workload]:
    """Those that run the whole model."""
    return [workload for workload in workloads if workload.kind != "long_attention"]


def from_tokens(threshold: int) -> str:
    """A choice that is a threshold, in words."""
    if threshold == 1:
        return "in every pass"
    return f"in passes of {threshold:,} tokens or more"


def decoder_layers(model: Model) -> list[Any]:
    """The decoder's layers. Those of another machine's part of a pipeline are left out."""
    return [layer for layer in getattr(model.language_model, "layers", []) if layer is not None]


def build_pass(model: Model, num_tokens: int) -> None:
    """Build a pass's lazy graph and drop it, for a hook that wants to see what the model calls."""
    model.forward(mx.zeros((1, num_tokens), mx.int32), model.make_cache(), [Row(0, num_tokens, [])])


def noise(shape: tuple[int, ...], dtype: mx.Dtype, seed: int = 0) -> mx.array:
    return mx.random.normal(shape, key=mx.random.key(seed)).astype(dtype)


def input_width(linear: Any) -> int:
    """The width of what a linear layer takes, whether it is quantized or not."""
    if "scales" in linear:
        return int(linear.scales.shape[-1] * linear.group_size)
    return int(linear.weight.shape[-1])
