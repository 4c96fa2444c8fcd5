"""Drafts with Nemotron-H's MTP head, in which each layer is either attention or experts."""

import mlx.core as mx
from mlx_vlm.models.cache import KVCache as LibraryCache

from mlxserve.engine.kv_cache.cache import KVCache
from mlxserve.engine.spec_decode.mtp import MTPProposer

_ATTENTION = "*"


class NemotronMTPProposer(MTPProposer):
    """Its first layer holds the weights that join the inputs, and its last the final norm."""

    def new_caches(self, kv_bits: int | None) -> list[KVCache]:
        layers = [LibraryCache() for layer in self.module.layers if layer.block_type == _ATTENTION]
        return [KVCache(layers, kv_bits)]

    def forward(self, cache: KVCache, tokens: mx.array, state: mx.array) -> mx.array:
        layers, layer_caches = self.module.layers, iter(cache.layers)
        inputs = [layers[0].enorm(self.target.embed(tokens)), layers[0].hnorm(state)]
        state = layers[0].eh_proj(mx.concatenate(inputs, axis=-1))
        mask = cache.layers[0].make_mask(tokens.shape[1])
        for layer in layers:
            layer_cache = next(layer_caches) if layer.block_type == _ATTENTION else None
            state = layer(state, mask, layer_cache)
        normed: mx.array = layers[-1].final_layernorm(state)
        return normed
