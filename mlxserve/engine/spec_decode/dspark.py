"""Drafts with DSpark, which corrects a block's logits by a low-rank table of token pairs."""

from typing import Any

import mlx.core as mx

from mlxserve.engine.spec_decode.dflash import DFlashProposer, Place
from mlxserve.engine.spec_decode.drafter import DraftLogits
from mlxserve.models.embeddings import Embeddings, drafted_ids


class DSparkProposer(DFlashProposer):
    """Adds to each place's logits a bias that the token before it gives."""

    def __init__(self, module: Any, target: Embeddings, config: dict[str, Any]) -> None:
        super().__init__(module, target, config)
        self.drafts_at_known_token = module.config.sample_from_anchor
        self._ids = drafted_ids(module.d2t, target.vocabulary)

    def logits_after(self, previous: mx.array, place: Place) -> DraftLogits:
        logits = self.module.markov_head.apply_step_logits(place.logits, previous)
        return DraftLogits(logits, self._ids)
