"""GELU for a CPU, where MLX's `erf` takes twice as long as all of an encoder's matrix products."""

import functools
from typing import Any

import mlx.core as mx
from mlx.nn.layers.activations import GELU, gelu

# Abramowitz and Stegun's 7.1.28, highest power first: erf(z) is 1 - 1 / p(z)^16, to within 3e-7.
_COEFFICIENTS = (4.30638e-5, 2.765672e-4, 1.520143e-4, 9.2705272e-3, 4.22820123e-2, 7.05230784e-2)


def has_slow_gelu(dtype: mx.Dtype) -> bool:
    """Whether `polynomial_gelu` should take the place of MLX's own, for this type."""
    return dtype == mx.float32 and mx.default_device() == mx.cpu


@functools.partial(mx.compile, shapeless=True)
def polynomial_gelu(x: mx.array) -> mx.array:
    """Exact GELU, with `erf` computed by a polynomial."""
    size = mx.abs(x)
    z = size * 0.5**0.5
    tail: mx.array = 1 / (functools.reduce(lambda p, c: (p + c) * z, _COEFFICIENTS, 0 * z) + 1)
    for _ in range(4):
        tail = tail * tail
    return (x + size * (1 - tail)) * 0.5


def use_polynomial_gelu(model: Any) -> None:
    """Replace a float32 model's exact GELU layers, and leave the approximate ones."""
    probe = mx.array([-2.5, 0.7])
    for parent in model.modules():
        for name, layer in list(parent.items()):
            if isinstance(layer, GELU) and mx.array_equal(layer(probe), gelu(probe)):
                setattr(parent, name, polynomial_gelu)
