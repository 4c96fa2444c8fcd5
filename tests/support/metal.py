"""A stand-in for Metal's choice of attention kernels, which a machine without Metal cannot ask.

The rules are those of `use_fallback` in MLX 0.32.2's Metal back end. Later versions fuse more,
which the engine finds out on a Mac by asking MLX.
"""

import contextlib
from typing import NamedTuple
from unittest import mock

from mlxserve.models import kernels, seams
from mlxserve.models.kernels import AttentionShape


class Chip(NamedTuple):
    # The M5's matrix units have a kernel for long chunks with heads of 256.
    has_matrix_units: bool

    def fuses(self, shape, num_queries, num_keys, mask):
        width = shape.key_width
        if width != shape.value_width:
            return (width, shape.value_width) == (192, 128) and self._fits_vector(
                shape, num_queries
            )
        if num_queries <= 8:
            return width in (64, 96, 128, 256) and self._fits_vector(shape, num_queries)
        if self.has_matrix_units and width == 256 and num_queries >= 1024 and mask != "array":
            return True
        return width in (64, 72, 80, 96, 128)

    def _fits_vector(self, shape, num_queries):
        return num_queries <= 8 and num_queries * shape.heads // shape.kv_heads <= 32


M4, M5 = Chip(has_matrix_units=False), Chip(has_matrix_units=True)


def rules_of(chip):
    """Have the engine plan its attention for this chip, or with None for the real device."""
    if chip is None:
        return contextlib.nullcontext()
    return mock.patch.object(kernels, "_ask_mlx", chip.fuses)


class Call(NamedTuple):
    shape: AttentionShape
    num_queries: int
    num_keys: int
    mask: str


@contextlib.contextmanager
def attention_calls():
    """Collect the calls of MLX's attention, from the engine and straight from a model."""
    calls, attention = [], seams.attention

    def noted(queries, keys, values, mask=None, window_size=-1, **options):
        kind = "window" if window_size > 0 else "causal"
        if not isinstance(mask, str | None):
            kind = "array"
        shape = AttentionShape.of(queries, keys, values)
        calls.append(Call(shape, queries.shape[2], keys.shape[2], kind))
        return attention(queries, keys, values, mask=mask, window_size=window_size, **options)

    def ask_unnoted(*arguments, ask=kernels._ask_mlx):
        with mock.patch.object(seams, "attention", attention):
            return ask(*arguments)

    with (
        mock.patch.object(seams, "attention", noted),
        mock.patch.object(kernels, "_ask_mlx", ask_unnoted),
        seams.attention_replaced(noted),
    ):
        yield calls
