"""One block's attention, cut into calls that are fused, or whose scores are small."""

import mlx.core as mx

from mlxserve.engine.kv_cache.layout import Mask
from mlxserve.models import seams
from mlxserve.models.kernels import AttentionShape, MaskKind, is_fused, plan_tiling


def tiled_attention(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    scale: float,
    mask: Mask,
    sinks: mx.array | None,
    max_score_bytes: int,
) -> mx.array:
    """Attention of queries [rows, heads, tokens, width], which are the last of the keys' tokens."""
    num_rows, _, num_queries, _ = queries.shape
    shape = AttentionShape.of(queries, keys, values)
    if num_queries == 1:
        return _attend(queries, keys, values, scale, mask, sinks)

    tiling = plan_tiling(
        shape, num_queries, keys.shape[2], _kind(mask), max_score_bytes // num_rows
    )
    heads_per_key = shape.heads // shape.kv_heads
    by_heads = []
    previous = None
    for first_head in range(0, shape.kv_heads, tiling.kv_heads):
        kv_heads = slice(first_head, first_head + tiling.kv_heads)
        heads = slice(kv_heads.start * heads_per_key, kv_heads.stop * heads_per_key)
        tiles = []
        for start in range(0, num_queries, tiling.queries):
            end = min(start + tiling.queries, num_queries)
            tile = queries[:, heads, start:end]
            if previous is not None and not tiling.is_fused:
                # Or MLX would evaluate the tiles side by side, and hold all their scores at once.
                tile = mx.depends(tile, previous)
            if mask.array is None:
                seen = slice(keys.shape[2] - (num_queries - end))
                tile_mask = mask
            else:
                seen = slice(None)
                tile_mask = Mask(mask.array[..., start:end, :])
            tile_keys, tile_values = keys[:, kv_heads, seen], values[:, kv_heads, seen]
            tile_sinks = None if sinks is None else sinks[heads]
            previous = _attend(tile, tile_keys, tile_values, scale, tile_mask, tile_sinks)
            tiles.append(previous)
        by_heads.append(mx.concatenate(tiles, axis=2))
    return mx.concatenate(by_heads, axis=1)


def _attend(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    scale: float,
    mask: Mask,
    sinks: mx.array | None,
) -> mx.array:
    """One call of MLX's attention."""
    num_rows, heads, num_queries, width = queries.shape
    if mask.window is not None:
        first_seen = max(keys.shape[2] - num_queries - mask.window + 1, 0)
        keys, values = keys[:, :, first_seen:], values[:, :, first_seen:]
    if num_queries > 1:
        given = "causal" if mask.array is None else mask.array
        window = mask.window if mask.window and mask.window < keys.shape[2] else -1
        return seams.attention(
            queries, keys, values, scale=scale, mask=given, window_size=window, sinks=sinks
        )

    shape = AttentionShape.of(queries, keys, values)
    if sinks is not None or is_fused(shape, 1, keys.shape[2], _kind(Mask(mask.array))):
        return seams.attention(queries, keys, values, scale=scale, mask=mask.array, sinks=sinks)
    # Unfused, MLX would read the keys again for each head that shares them. So those heads stand
    # in for the query tokens of one head.
    lines = queries.reshape(num_rows, shape.kv_heads, -1, width)
    output = seams.attention(lines, keys, values, scale=scale, mask=mask.array)
    return output.reshape(num_rows, heads, 1, -1)


def _kind(mask: Mask) -> MaskKind:
    if mask.array is not None:
        return "array"
    if mask.window is not None:
        return "window"
    return "causal"
