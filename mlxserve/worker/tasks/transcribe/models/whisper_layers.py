"""Whisper's forward passes, on mlx-audio's layers.

The library's own decoder takes rows of one length only. Its attention is also unfused, and scales
a copy of all the audio's keys for every token.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx.nn.layers.activations import gelu
from mlx_audio.stt.models.whisper.whisper import sinusoids

from mlxserve.models.gelu import has_slow_gelu, polynomial_gelu
from mlxserve.worker.tasks.transcribe.passes import Resumable

# One layer's keys and values, each [1, heads, positions, head size].
KeysAndValues = tuple[mx.array, mx.array]


class WindowCache:
    """One window's KV cache, by decoder layer: of its audio, and of its text so far."""

    def __init__(self, audio: list[KeysAndValues]) -> None:
        self.audio = audio
        self.text: dict[int, KeysAndValues] = {}
        self.num_tokens = 0

    def extend_text(self, layer: int, keys: mx.array, values: mx.array) -> KeysAndValues:
        """Append new tokens' keys and values, and return all of the layer's."""
        if layer in self.text:
            old_keys, old_values = self.text[layer]
            keys = mx.concatenate([old_keys, keys], axis=2)
            values = mx.concatenate([old_values, values], axis=2)
        self.text[layer] = keys, values
        return keys, values

    def clear_text(self) -> None:
        self.text, self.num_tokens = {}, 0

    def release(self) -> None:
        self.audio = []
        self.clear_text()


def window_bytes(dims: Any, dtype: mx.Dtype) -> int:
    """The most memory that a window holds while it is decoded: its features and its KV cache."""
    cached = 2 * dims.n_text_layer * (dims.n_audio_ctx + dims.n_text_ctx) * dims.n_text_state
    return int(cached + dims.n_audio_ctx * dims.n_audio_state) * dtype.size


class WhisperLayers:
    """Runs the encoder on one window, and the decoder on any number of them."""

    def __init__(self, module: Any) -> None:
        self._encoder = module.encoder
        self._decoder = module.decoder

    def encode(self, spectrogram: mx.array) -> Resumable[mx.array]:
        """Return a window's features, pausing before each layer."""
        encoder = self._encoder
        hidden = _gelu(encoder.conv2(_gelu(encoder.conv1(spectrogram))))
        hidden += sinusoids(*hidden.shape[1:]).astype(hidden.dtype)
        for block in encoder.blocks:
            mx.eval(hidden)
            yield None
            normed = block.attn_ln(hidden)
            keys, values = _keys_and_values(block.attn, normed)
            attended = _attend(_queries(block.attn, normed), keys, values)
            hidden = _feed_forward(block, hidden + _project_out(block.attn, [attended]))
        features: mx.array = encoder.ln_post(hidden)
        return features

    def make_cache(self, features: mx.array) -> WindowCache:
        audio = []
        for block in self._decoder.blocks:
            keys, values = _keys_and_values(block.cross_attn, features)
            # Every token reads them, a head at a time.
            audio.append((mx.contiguous(keys), mx.contiguous(values)))
        # Or a whole batch's encoders would be left for its first step, which cannot be paused.
        mx.eval(audio)
        return WindowCache(audio)

    def decode(self, tokens: Sequence[mx.array], caches: Sequence[WindowCache]) -> list[mx.array]:
        """One pass over each window's next tokens. Returns their hidden states, by window.

        The tokens are packed into one line, so each weight is read once. Only attention runs for
        each window, on its own cache, so nothing is padded, or copied when one joins or leaves.
        """
        decoder = self._decoder
        bounds = itertools.accumulate((row.size for row in tokens), initial=0)
        spans = [slice(first, last) for first, last in itertools.pairwise(bounds)]
        positions: list[int] = []
        for row, cache in zip(tokens, caches, strict=True):
            positions += range(cache.num_tokens, cache.num_tokens + row.size)
            cache.num_tokens += row.size
        hidden = decoder.token_embedding(mx.concatenate(list(tokens)))
        hidden = (hidden + decoder.positional_embedding[mx.array(positions)])[None]

        for layer, block in enumerate(decoder.blocks):
            normed = block.attn_ln(hidden)
            queries = _queries(block.attn, normed)
            keys, values = _keys_and_values(block.attn, normed)
            attended = []
            for span, cache in zip(spans, caches, strict=True):
                text = cache.extend_text(layer, keys[:, :, span], values[:, :, span])
                attended.append(_attend(queries[:, :, span], *text, is_causal=True))
            hidden += _project_out(block.attn, attended)

            queries = _queries(block.cross_attn, block.cross_attn_ln(hidden))
            attended = [
                _attend(queries[:, :, span], *cache.audio[layer])
                for span, cache in zip(spans, caches, strict=True)
            ]
            hidden = _feed_forward(block, hidden + _project_out(block.cross_attn, attended))
        hidden = decoder.ln(hidden)[0]
        return [hidden[span] for span in spans]

    def logits(self, hidden: mx.array) -> mx.array:
        logits: mx.array = self._decoder.token_embedding.as_linear(hidden)
        return logits.astype(mx.float32)


def _split_heads(projected: mx.array, num_heads: int) -> mx.array:
    return projected.reshape(1, projected.shape[1], num_heads, -1).transpose(0, 2, 1, 3)


def _queries(attention: Any, hidden: mx.array) -> mx.array:
    return _split_heads(attention.query(hidden), attention.n_head)


def _keys_and_values(attention: Any, hidden: mx.array) -> KeysAndValues:
    keys, values = attention.key(hidden), attention.value(hidden)
    return _split_heads(keys, attention.n_head), _split_heads(values, attention.n_head)


def _attend(
    queries: mx.array, keys: mx.array, values: mx.array, is_causal: bool = False
) -> mx.array:
    mask = "causal" if is_causal and queries.shape[2] > 1 else None
    scale = queries.shape[-1] ** -0.5
    return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask)


def _project_out(attention: Any, attended: list[mx.array]) -> mx.array:
    """Join the windows' tokens and their heads, and apply the output projection."""
    joined = mx.concatenate(attended, axis=2).transpose(0, 2, 1, 3).flatten(2)
    projected: mx.array = attention.out(joined)
    return projected


def _gelu(hidden: mx.array) -> mx.array:
    activated: mx.array = polynomial_gelu(hidden) if has_slow_gelu(hidden.dtype) else gelu(hidden)
    return activated


def _feed_forward(block: Any, hidden: mx.array) -> mx.array:
    update: mx.array = block.mlp2(_gelu(block.mlp1(block.mlp_ln(hidden))))
    return hidden + update
