"""Drafts with DFlash2, which picks a path through the likeliest tokens at each place of a block."""

from typing import Any

import mlx.core as mx

from mlxserve.engine.spec_decode.dflash import DFlashProposer, Place
from mlxserve.engine.spec_decode.drafter import DraftLogits
from mlxserve.models.embeddings import Embeddings


class DFlash2Proposer(DFlashProposer):
    """Scores a place's few candidates again, by how well each follows the token before."""

    def __init__(self, module: Any, target: Embeddings, config: dict[str, Any]) -> None:
        super().__init__(module, target, config)
        self.embedding_scale = module.config.input_embedding_scale
        self.logit_scale = module.config.output_multiplier

    def logits_after(self, previous: mx.array, place: Place) -> DraftLogits:
        selector = self.module.candidate_selector
        ids = mx.argpartition(place.logits, -selector.top_k, axis=1)[:, -selector.top_k :]
        query = selector.predecessor_codebook(previous) * selector.hidden_projection(place.state)
        affinities = (selector.successor_codebook(ids) @ query[:, :, None])[:, :, 0]
        return DraftLogits(mx.take_along_axis(place.logits, ids, axis=1) + affinities, ids)
