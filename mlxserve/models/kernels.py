"""Which shapes of attention MLX runs as one fused kernel on a GPU.

From `has_fused_kernel` and `use_fallback` in MLX's Metal back end. Anything else, and everything on
a CPU, runs as separate operations that hold a score for each head, query and key.
"""

from typing import NamedTuple

_VECTOR_QUERIES = 8
_VECTOR_LINES = 32
_VECTOR_WIDTHS = {(64, 64), (96, 96), (128, 128), (256, 256), (192, 128)}
_MATRIX_WIDTHS = {(size, size) for size in (64, 72, 80, 96, 128)}
# The scores, the masked scores and their softmax may all be alive at once.
_SCORE_COPIES = 3


class AttentionShape(NamedTuple):
    """The sizes of one layer's attention."""

    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    itemsize: int

    def is_fused(self, queries: int, on_gpu: bool) -> bool:
        """Whether attention for this many query tokens a row runs as one kernel."""
        widths = self.key_width, self.value_width
        if queries > _VECTOR_QUERIES:
            return on_gpu and widths in _MATRIX_WIDTHS
        lines = queries * self.heads // self.kv_heads
        return on_gpu and widths in _VECTOR_WIDTHS and lines <= _VECTOR_LINES

    def score_bytes(self, on_gpu: bool) -> int:
        """What a prefill holds for each pair of a new token and an earlier one."""
        fused = self.is_fused(_VECTOR_QUERIES + 1, on_gpu)
        return 0 if fused else _SCORE_COPIES * self.heads * self.itemsize


def fused_widths(shapes: set[AttentionShape], widths: tuple[int, ...], on_gpu: bool) -> list[int]:
    """Those of these step widths at which no layer loses a fused kernel that it has at width 1."""
    fused = [shape for shape in shapes if shape.is_fused(1, on_gpu)]
    return [width for width in widths if all(shape.is_fused(width, on_gpu) for shape in fused)]
