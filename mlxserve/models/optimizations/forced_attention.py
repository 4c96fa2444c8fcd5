"""MLX's fused attention for a prefill with heads of 192 or 256, which it does not pick by itself.

Without it, such attention runs unfused and in tiles. The fused kernel holds no scores, and which of
the two is faster depends on the chip.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from mlxserve.models import kernels, seams
from mlxserve.models.kernels import AttentionShape
from mlxserve.models.optimizations.optimization import ON, Optimization, build_pass, noise, replaced
from mlxserve.protocol.tuning import Workload

_QUERIES, _KEYS = 64, 256


class ForcedAttention(Optimization):
    name = "forced_attention"

    @functools.cached_property
    def shapes(self) -> list[AttentionShape]:
        """The model's shapes of attention that MLX fuses only when it is told to."""
        seen = set()

        def note(queries: mx.array, keys: mx.array, values: mx.array, **options: Any) -> mx.array:
            seen.add(AttentionShape.of(queries, keys, values))
            return seams.attention(queries, keys, values, **options)

        with seams.attention_replaced(note):
            build_pass(self.model, 2)
        unfused = [
            shape for shape in seen if not kernels.is_fused(shape, _QUERIES, _KEYS, "causal")
        ]
        return sorted(filter(_can_be_forced, unfused), key=lambda shape: shape[:4])

    def why_not(self) -> str | None:
        if self.shapes:
            return None
        return "its attention is fused already, or has no fused kernel on this device"

    def candidates(self, workloads: list[Workload]) -> dict[int, list[Workload]]:
        return {ON: [work for work in workloads if work.pass_tokens > kernels.MAX_DRAFT_QUERIES]}

    def describe(self, choice: int) -> str:
        return "fused attention in a prefill, and not tiles"

    @contextlib.contextmanager
    def applied(self, choice: int) -> Iterator[None]:
        attention, shapes = seams.attention, self.shapes

        def attend(queries: mx.array, keys: mx.array, values: mx.array, **options: Any) -> mx.array:
            is_prefill = queries.shape[2] > kernels.MAX_DRAFT_QUERIES
            if is_prefill and AttentionShape.of(queries, keys, values) in shapes:
                # MLX raises if it has no kernel for this call's kind of mask.
                with contextlib.suppress(ValueError):
                    return attention(queries, keys, values, **options, force_fused=True)
            return attention(queries, keys, values, **options)

        # The engine asks this same function what is fused, and so stops cutting tiles.
        with replaced(seams, "attention", attend), seams.attention_replaced(attend):
            kernels.forget_answers()
            try:
                yield
            finally:
                kernels.forget_answers()

    def sample(self, choice: int) -> list[mx.array]:
        return [_attend(shape) for shape in self.shapes]


def random_inputs(shape: AttentionShape, num_queries: int, num_keys: int) -> list[mx.array]:
    """Queries, keys and values for one row."""
    return [
        noise((1, shape.heads, num_queries, shape.key_width), shape.dtype, 0),
        noise((1, shape.kv_heads, num_keys, shape.key_width), shape.dtype, 1),
        noise((1, shape.kv_heads, num_keys, shape.value_width), shape.dtype, 2),
    ]


def _attend(shape: AttentionShape, force_fused: bool = False) -> mx.array:
    options: dict[str, Any] = {"scale": shape.key_width**-0.5, "mask": "causal"}
    if force_fused:
        options["force_fused"] = True
    return seams.attention(*random_inputs(shape, _QUERIES, _KEYS), **options)


def _can_be_forced(shape: AttentionShape) -> bool:
    try:
        _attend(shape, force_fused=True)
    except ValueError:
        return False
    return True
