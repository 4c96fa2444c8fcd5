"""Drafts with GLM-4.7-Flash's MTP head. mlx-vlm has its layer, but no module for the whole."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, cast

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import RMSNorm
from mlx_vlm.models.glm4_moe_lite.config import ModelConfig
from mlx_vlm.models.glm4_moe_lite.language import Glm4MoeLiteDecoderLayer, LanguageModel

from mlxserve.engine.kv_cache.cache import KVCache
from mlxserve.engine.kv_cache.feed import Feed, attention_pass
from mlxserve.engine.spec_decode.mtp import MTPProposer
from mlxserve.engine.traits import Traits

_LATENT_ATTENTION = "its drafter's attention computes on the cached keys"
_BESIDE_LAYER = ("enorm.", "hnorm.", "eh_proj.", "shared_head_norm.")


class GlmHead(Module):
    """The head's weights. It shares the target's embeddings and output head."""

    def __init__(self, text_config: dict[str, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        config = ModelConfig.from_dict(text_config)
        width, epsilon = config.hidden_size, config.rms_norm_eps
        self.enorm = RMSNorm(width, epsilon)
        self.hnorm = RMSNorm(width, epsilon)
        self.eh_proj = Linear(2 * width, width, bias=False)
        self.layers = [Glm4MoeLiteDecoderLayer(config, config.num_hidden_layers)]
        self.shared_head_norm = RMSNorm(width, epsilon)
        # What the library's `sanitize` reads.
        self.args = replace(config, num_hidden_layers=1)

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        """Its weights under this module's names, as GLM publishes them or as mlx-vlm saves them."""
        renamed = {}
        for key, array in weights.items():
            if key.endswith("rotary_emb.inv_freq"):
                continue
            name = key.removeprefix("model.").replace("shared_head.norm.", "shared_head_norm.")
            if not name.startswith(_BESIDE_LAYER):
                name = f"layers.0.{name.removeprefix('mtp_block.')}"
            renamed[f"model.{name}"] = array
        # This stacks the experts and splits a projection, as for any of the target's layers.
        renamed = LanguageModel.sanitize(cast(LanguageModel, self), renamed)
        return {name.removeprefix("model."): array for name, array in renamed.items()}


class GlmMTPProposer(MTPProposer):
    """Its attention is latent, as its target's is, so all rows stay in one group of buffers."""

    def traits(self, target: Traits) -> Traits:
        return replace(
            super().traits(target),
            ungrouped_because=target.ungrouped_because or _LATENT_ATTENTION,
            unpacked_because=target.unpacked_because or _LATENT_ATTENTION,
        )

    def attending(self, feed: Feed) -> AbstractContextManager[None]:
        return attention_pass([feed], mx.array(feed.cache.lengths), handles=False)

    def forward(self, cache: KVCache, tokens: mx.array, state: mx.array) -> mx.array:
        module = self.module
        inputs = [module.enorm(self.target.embed(tokens)), module.hnorm(state)]
        state = module.eh_proj(mx.concatenate(inputs, axis=-1))
        mask = cache.layers[0].make_mask(tokens.shape[1], return_array=True)
        normed: mx.array = module.shared_head_norm(module.layers[0](state, mask, cache.layers[0]))
        return normed
