"""An MLP's gate and up projections as one matrix product, in dense layers and in experts.

They take the same input, so one product over both matrices reads the same bytes with a kernel
fewer. The two layers' weights become views of the joined matrix. So nothing is held twice, and the
library's own code still runs on them.
"""

import contextlib
import copy
import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

from mlxserve.models import seams
from mlxserve.models.arrays import activation_type
from mlxserve.models.optimizations.optimization import (
    ON,
    Optimization,
    decoder_layers,
    input_width,
    model_workloads,
    noise,
)
from mlxserve.protocol.tuning import OFF, Workload

# A layer's arrays, each with the axis that runs over its outputs.
_OUTPUT_AXES = {"weight": -2, "scales": -2, "biases": -2, "bias": -1}
# Their mlx-vlm code hands the experts' weights to kernels of its own, which would copy a view.
_OWN_EXPERT_KERNELS = (
    "mlx_vlm.models.inkling2",
    "mlx_vlm.models.mistral_large4",
    "mlx_vlm.models.switch_layers",
)


class _JoinedPair:
    """One MLP's two projections. Whichever it calls first computes both."""

    def __init__(self, mlp: Any) -> None:
        self.halves = mlp.gate_proj, mlp.up_proj
        self._joined = copy.copy(mlp.gate_proj)
        for name in list(self._joined):
            axis = _OUTPUT_AXES[name]
            whole = mx.concatenate([half[name] for half in self.halves], axis)
            views = mx.split(whole, 2, axis)
            mx.eval(views)
            self._joined[name] = whole
            self.halves[0][name], self.halves[1][name] = views
        # The old matrices would otherwise pile up in MLX's pool of freed buffers.
        mx.synchronize()
        mx.clear_cache()
        # The projection that has not been called yet, the arguments that it must get, its result.
        self._pending: tuple[Any, tuple[Any, ...], mx.array] | None = None

    def project(self, module: Any, call: Callable[..., Any], arguments: Any, options: Any) -> Any:
        if self._pending:
            expected, inputs, output = self._pending
            self._pending = None
            if module is expected and list(map(id, arguments)) == list(map(id, inputs)):
                return output
        gate, up = mx.split(self._joined(*arguments, **options), 2, axis=-1)
        if module is self.halves[0]:
            self._pending = self.halves[1], arguments, up
            return gate
        self._pending = self.halves[0], arguments, gate
        return up


class _FusedGateUp(Optimization):
    default = ON

    @abstractmethod
    def _find_mlps(self, module: Any) -> list[Any]:
        """Those among a module and its children whose projections can be joined."""

    @functools.cached_property
    def _mlps(self) -> list[Any]:
        modules = [module for layer in decoder_layers(self.model) for module in layer.modules()]
        found = [mlp for module in modules for mlp in self._find_mlps(module)]
        return list({id(mlp): mlp for mlp in found}.values())

    @functools.cached_property
    def _pairs(self) -> list[_JoinedPair]:
        return [_JoinedPair(mlp) for mlp in self._mlps]

    def describe(self, choice: int) -> str:
        if choice == OFF:
            return "a product each for gate and up"
        return "one product for gate and up"

    @contextlib.contextmanager
    def applied(self, choice: int) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for pair in self._pairs:
                hooks.enter_context(seams.hooked(pair.halves, pair.project))
            yield

    def _project(self, shape: tuple[int, ...], *more: mx.array) -> list[mx.array]:
        mlp = self._mlps[0]
        inputs = noise(
            (*shape, input_width(mlp.gate_proj)), activation_type(self.model.language_model)
        )
        return [mlp.gate_proj(inputs, *more), mlp.up_proj(inputs, *more)]


class FusedMLP(_FusedGateUp):
    name = "fused_mlp"

    def _find_mlps(self, module: Any) -> list[Any]:
        return [module] if _can_join(module, ("Linear", "QuantizedLinear")) else []

    def why_not(self) -> str | None:
        return None if self._mlps else "it has no dense gate and up projections of one format"

    def candidates(self, workloads: list[Workload]) -> dict[int, list[Workload]]:
        # MLX picks a product's kernel by the matrix's size too, so a chip may still prefer two.
        return {OFF: model_workloads(workloads)}

    def sample(self, choice: int) -> list[mx.array]:
        return self._project((1, 3))


class FusedExperts(_FusedGateUp):
    name = "fused_experts"

    def _find_mlps(self, module: Any) -> list[Any]:
        if any(kind.__module__.startswith(_OWN_EXPERT_KERNELS) for kind in type(module).__mro__):
            return []
        blocks = [child for child in module.values() if _class_name(child) == "SwitchGLU"]
        kinds = "SwitchLinear", "QuantizedSwitchLinear"
        return [block for block in blocks if _can_join(block, kinds)]

    def why_not(self) -> str | None:
        return (
            None if self._mlps else "it has no experts with gate and up projections of one format"
        )

    def candidates(self, workloads: list[Workload]) -> dict[int, list[Workload]]:
        return {}

    @contextlib.contextmanager
    def applied(self, choice: int) -> Iterator[None]:
        of_mlx_vlm = [mlp for mlp in self._mlps if hasattr(mlp, "tokenwise_decode")]
        with super().applied(choice), seams.hooked(of_mlx_vlm, _a_token_a_line):
            yield

    def sample(self, choice: int) -> list[mx.array]:
        last_expert = self._mlps[0].gate_proj.num_experts - 1
        return self._project((2, 1, 1), mx.array([[0, last_expert], [last_expert, 0]]))


def _a_token_a_line(module: Any, call: Callable[..., Any], arguments: Any, options: Any) -> Any:
    """Keep mlx-vlm's experts off their path for a few tokens a row, which would copy the views."""
    inputs, indices = arguments[:2]
    if len(arguments) > 2 or options or inputs.ndim != 3 or inputs.shape[1] == 1:
        return call(*arguments, **options)
    output = call(inputs.reshape(-1, 1, inputs.shape[2]), indices.reshape(-1, 1, indices.shape[2]))
    return output.reshape(*indices.shape, -1)


def _can_join(mlp: Any, class_names: tuple[str, ...]) -> bool:
    """A shard's layers are of other classes, and so are left as they are."""
    gate, up = mlp.get("gate_proj"), mlp.get("up_proj")
    if _class_name(gate) not in class_names or _class_name(gate) != _class_name(up):
        return False
    return set(gate) <= set(_OUTPUT_AXES) and _format(gate) == _format(up)


def _class_name(module: Any) -> str:
    return type(module).__name__


def _format(layer: Any) -> list[object]:
    arrays = {name: (array.shape, array.dtype) for name, array in layer.items()}
    return [arrays, *(getattr(layer, name, None) for name in ("bits", "group_size", "mode"))]
