"""A linear layer that is trained on whitened inputs, and stored as a plain one.

Embeddings and hidden states vary far more in a few directions than in all others, and Adam is slow
to learn from those others. Whitening evens them out, and costs nothing once it is folded in.
"""

from collections.abc import Iterable

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module
from mlx.nn.layers.linear import Linear

# Added to each direction's variance, as a share of their mean. A direction that the sample lacks
# would otherwise be amplified without bound.
_DAMPING = 0.3


class WhitenedLinear(Module):
    """Stands in for a `Linear` with no bias, whose input is several parts side by side."""

    def __init__(self, layer: Linear, whitening: list[mx.array]) -> None:
        """`whitening` has a matrix for each part, from `measure_whitening`."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.weight = layer.weight
        self.whitening = whitening
        self.freeze(keys="whitening")

    def __call__(self, inputs: mx.array) -> mx.array:
        return self._whiten(mx.stop_gradient(inputs)) @ self.weight.T

    def folded(self) -> Linear:
        """The plain layer that computes the same."""
        outputs, inputs = self.weight.shape
        layer = Linear(inputs, outputs, bias=False)
        # Each matrix is symmetric, so it applies to the weight's rows as it does to inputs.
        layer.weight = self._whiten(self.weight)
        return layer

    def _whiten(self, rows: mx.array) -> mx.array:
        parts = zip(mx.split(rows, len(self.whitening), axis=-1), self.whitening, strict=True)
        return mx.concatenate([part @ matrix for part, matrix in parts], axis=-1)


def measure_whitening(samples: Iterable[list[mx.array]]) -> list[mx.array]:
    """A matrix for each part. A sample is the parts of some inputs, as [inputs, width]."""
    moments = mx.array(0.0)
    count = 0
    for parts in samples:
        moments += mx.stack([part.T @ part for part in parts])
        count += len(parts[0])
        mx.eval(moments)
    return [_whitening(part_moments / count) for part_moments in moments]


def _whitening(moments: mx.array) -> mx.array:
    """The ZCA matrix for inputs with these second moments. Its outputs have a mean square of 1."""
    variances, directions = np.linalg.eigh(np.array(moments))
    damped = variances + _DAMPING * variances.mean()
    gains = 1 / np.sqrt(damped * (variances / damped).mean())
    return mx.array((directions * gains) @ directions.T)
