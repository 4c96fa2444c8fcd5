"""Keys and values in 8 or 4 bits, and attention that reads them as they are stored."""

import mlx.core as mx

from mlxserve.engine.kv_cache.layout import Mask

_GROUP_SIZE = 32

# Packed numbers, scales and biases.
Quantized = list[mx.array]


def quantize(array: mx.array, bits: int) -> Quantized:
    return list(mx.quantize(_padded(array), _GROUP_SIZE, bits))


def dequantize(stored: Quantized, bits: int, width: int) -> mx.array:
    packed, scales, biases = stored
    return mx.dequantize(packed, scales, biases, _GROUP_SIZE, bits)[..., :width]


def quantized_attention(
    queries: mx.array,
    keys: Quantized,
    values: Quantized,
    bits: int,
    value_width: int,
    scale: float,
    mask: Mask,
    sinks: mx.array | None,
) -> mx.array:
    """Attention for a few query tokens, which never dequantizes the keys or values."""
    rows, heads, count, _ = queries.shape
    _, kv_heads, context, _ = keys[0].shape
    # The heads that share keys become the lines of one matrix, so the keys are read once.
    lines = _padded(queries * scale).reshape(rows, kv_heads, heads // kv_heads * count, -1)
    scores = _product(lines, keys, bits, transpose=True).reshape(rows, heads, count, context)
    seen = mask.array
    if seen is None and (count > 1 or mask.window):
        ages = mx.arange(context - count, context)[:, None] - mx.arange(context)
        seen = (ages >= 0) & (ages < (mask.window or context))
    if seen is not None:
        scores = mx.where(seen, scores, mx.finfo(scores.dtype).min)
    if sinks is not None:
        column = mx.broadcast_to(sinks.reshape(-1, 1, 1), (rows, heads, count, 1))
        scores = mx.concatenate([scores, column.astype(scores.dtype)], axis=-1)
    weights = mx.softmax(scores, axis=-1, precise=True)[..., :context]
    # A line at a time: only for a vector does Metal spread a long context over the whole GPU.
    weights = weights.reshape(rows, kv_heads, -1, 1, context)
    output = _product(weights, [part[:, :, None] for part in values], bits, transpose=False)
    return output.reshape(rows, heads, count, -1)[..., :value_width]


def _product(left: mx.array, right: Quantized, bits: int, transpose: bool) -> mx.array:
    packed, scales, biases = right
    return mx.quantized_matmul(left, packed, scales, biases, transpose, _GROUP_SIZE, bits)


def _padded(array: mx.array) -> mx.array:
    missing = -array.shape[-1] % _GROUP_SIZE
    if not missing:
        return array
    return mx.pad(array, [(0, 0)] * 3 + [(0, missing)])
