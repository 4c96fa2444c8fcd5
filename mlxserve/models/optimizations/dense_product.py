"""A long chunk of a quantized model as dense products: each matrix is unpacked, used and freed.

Unpacking costs the same for any number of tokens, and the dense kernel is then the faster one.
"""

import functools
import math
from contextlib import AbstractContextManager
from typing import Any

import mlx.core as mx

from mlxserve.models.arrays import activation_type
from mlxserve.models.optimizations.optimization import (
    Optimization,
    decoder_layers,
    from_tokens,
    input_width,
    model_workloads,
    noise,
    replaced,
)
from mlxserve.protocol.tuning import Workload

_SAMPLE_OUTPUTS = 64


class DenseProduct(Optimization):
    """The choice is the fewest tokens that get dense products."""

    name = "dense_product"
    goes_by_steps = True

    @functools.cached_property
    def _linears(self) -> list[Any]:
        modules = [module for layer in decoder_layers(self.model) for module in layer.modules()]
        return [module for module in modules if "scales" in module and module.scales.ndim == 2]

    def why_not(self) -> str | None:
        if self._linears:
            return None
        if mx.default_device() == mx.cpu:
            return "its weights are not quantized, or were widened: see --dtype checkpoint"
        return "its weights are not quantized"

    def candidates(self, workloads: list[Workload]) -> dict[int, list[Workload]]:
        # The thresholds are the workloads' own sizes, so that none is below what was measured.
        steps: dict[int, list[Workload]] = {}
        for workload in reversed(model_workloads(workloads)):
            steps.setdefault(workload.pass_tokens, []).append(workload)
        return steps

    def describe(self, choice: int) -> str:
        return f"dense products {from_tokens(choice)}"

    def applied(self, choice: int) -> AbstractContextManager[None]:
        quantized_matmul = mx.quantized_matmul
        # Room for a joined gate and up, but not for a large output head, which takes gigabytes.
        max_size = 2 * max(linear.weight.size for linear in self._linears)

        def product(x: mx.array, w: mx.array, /, *arguments: Any, **options: Any) -> mx.array:
            if w.ndim == 2 and w.size <= max_size and math.prod(x.shape[:-1]) >= choice:
                return _dense_matmul(x, w, *arguments, **options)
            return quantized_matmul(x, w, *arguments, **options)

        return replaced(mx, "quantized_matmul", product)

    def sample(self, choice: int) -> list[mx.array]:
        linear = self._linears[0]
        inputs = noise((choice, input_width(linear)), activation_type(self.model.language_model))
        names = [name for name in ("weight", "scales", "biases") if name in linear]
        arrays = [linear[name][:_SAMPLE_OUTPUTS] for name in names]
        form = {"group_size": linear.group_size, "bits": linear.bits, "mode": linear.mode}
        return [mx.quantized_matmul(inputs, *arrays, **form)]


def _dense_matmul(
    x: mx.array,
    w: mx.array,
    scales: mx.array,
    biases: mx.array | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    stream: Any = None,
) -> mx.array:
    """What `mx.quantized_matmul` computes."""
    result_type = x.dtype if biases is None else mx.result_type(x, scales)
    # On a CPU only float32 reaches BLAS.
    dtype = mx.float32 if mx.default_device() == mx.cpu else result_type
    if biases is not None:
        scales, biases = scales.astype(dtype), biases.astype(dtype)
    matrix = mx.dequantize(w, scales, biases, group_size, bits, mode, dtype=dtype, stream=stream)
    if transpose:
        matrix = matrix.T
    return mx.matmul(x.astype(dtype), matrix, stream=stream).astype(result_type)
