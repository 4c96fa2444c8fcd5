"""The polynomial GELU, against MLX's exact one."""

import mlx.core as mx
from mlx import nn

from mlxserve.models.gelu import polynomial_gelu, use_polynomial_gelu


def test_it_is_gelu_to_within_rounding():
    values = mx.concatenate([mx.linspace(-40, 40, 100_001), mx.array([-1e30, -1e6, 1e6, 1e30])])
    assert mx.abs(polynomial_gelu(values) - nn.gelu(values)).max() < 2e-6


def test_only_the_exact_kind_is_replaced():
    model = nn.Module()
    model.exact, model.rough = nn.GELU(), nn.GELU(approx="precise")
    use_polynomial_gelu(model)
    assert model.exact is polynomial_gelu
    assert isinstance(model.rough, nn.GELU)
