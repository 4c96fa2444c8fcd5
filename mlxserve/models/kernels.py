"""Which calls of attention MLX runs as one fused kernel, and how to cut up those that it does not.

Unfused attention holds a score for each head, query and key. The rules for fusing differ by chip
and by version of MLX, so they are not copied here: MLX is asked, by building a call's lazy graph.
"""

import functools
from typing import Literal, NamedTuple

import mlx.core as mx

from mlxserve.models import seams
from mlxserve.models.arrays import primitives

# A step with drafts has at most this many queries a row. A wider one is a prefill.
MAX_DRAFT_QUERIES = 32
# Metal's kernel for a few queries takes no more than this many.
_VECTOR_QUERIES = 8
# The scores, the masked scores, their softmax and the last tile's may all be alive at once.
_SCORE_COPIES = 4
# A tile reads only the keys up to its end, so shorter tiles compute fewer scores that are masked.
_MAX_TILE_QUERIES = 512
# Each tile reads its keys again. Rather than have fewer queries than this, it takes fewer heads.
_MIN_TILE_QUERIES = 128
# Metal's matrix kernels work on this many lines at a time.
_LINES = 32

MaskKind = Literal["causal", "window", "array"]


class AttentionShape(NamedTuple):
    """The sizes of one layer's attention."""

    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    dtype: mx.Dtype

    @classmethod
    def of(cls, queries: mx.array, keys: mx.array, values: mx.array) -> "AttentionShape":
        return cls(queries.shape[1], keys.shape[1], keys.shape[3], values.shape[3], queries.dtype)

    @property
    def score_bytes(self) -> int:
        """What unfused attention holds for each pair of a query and a key."""
        return _SCORE_COPIES * self.heads * self.dtype.size


class Tiling(NamedTuple):
    """How much of a row's attention each call of MLX's function takes."""

    queries: int
    kv_heads: int
    is_fused: bool


def plan_tiling(
    shape: AttentionShape, num_queries: int, num_keys: int, mask: MaskKind, max_score_bytes: int
) -> Tiling:
    """One fused call, or else a few for a draft, or else tiles whose scores fit in these bytes."""
    if is_fused(shape, num_queries, num_keys, mask):
        return Tiling(num_queries, shape.kv_heads, is_fused=True)
    if num_queries <= MAX_DRAFT_QUERIES:
        for queries in range(min(num_queries - 1, _VECTOR_QUERIES), 1, -1):
            if is_fused(shape, queries, num_keys, mask):
                return Tiling(queries, shape.kv_heads, is_fused=True)

    kv_heads = shape.kv_heads
    queries = max_score_bytes // (shape.score_bytes * num_keys)
    if queries < min(num_queries, _MIN_TILE_QUERIES):
        kv_heads = 1
        queries = max_score_bytes * shape.kv_heads // (shape.score_bytes * num_keys)
    if _LINES < queries < num_queries:
        queries -= queries % _LINES
    return Tiling(max(min(queries, num_queries, _MAX_TILE_QUERIES), 1), kv_heads, is_fused=False)


def is_fused(shape: AttentionShape, num_queries: int, num_keys: int, mask: MaskKind) -> bool:
    """Whether this device runs such a call as one kernel."""
    # Rounded down to a power of two, so that a growing context seldom asks anew.
    rounded_keys = 1 << (num_keys.bit_length() - 1)
    return _ask_mlx(shape, num_queries, max(rounded_keys, num_queries), mask)


@functools.lru_cache(maxsize=4096)
def _ask_mlx(shape: AttentionShape, num_queries: int, num_keys: int, mask: MaskKind) -> bool:
    queries = mx.zeros((1, shape.heads, num_queries, shape.key_width), shape.dtype)
    keys = mx.zeros((1, shape.kv_heads, num_keys, shape.key_width), shape.dtype)
    values = mx.zeros((1, shape.kv_heads, num_keys, shape.value_width), shape.dtype)
    given: mx.array | str | None = None
    if mask == "array":
        given = mx.ones((num_queries, num_keys), mx.bool_)
    elif num_queries > 1:
        given = "causal"
    window = max(num_keys // 2, 1) if mask == "window" else -1
    output = seams.attention(queries, keys, values, scale=1, mask=given, window_size=window)
    return "ScaledDotProductAttention" in primitives(output)


# For when MLX's function comes to be called in another way.
forget_answers = _ask_mlx.cache_clear
