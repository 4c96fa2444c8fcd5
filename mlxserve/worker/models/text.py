"""The adapter over mlx-lm's text models."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import dequantize_model, load_model

from mlxserve.core.checkpoint import broken
from mlxserve.core.errors import describe
from mlxserve.worker.models.checkpoint import Checkpoint, loadable

# These take positions from the shape of the cached keys, which a padded batch makes wrong without
# raising. Families that do raise on a batch are found when they load.
_WRONG_IN_A_BATCH = ("mlx_lm.models.afm7", "mlx_lm.models.minimax_m3_vl")


class TextModel:
    def __init__(self, checkpoint: Checkpoint, float32: bool, trust_remote_code: bool) -> None:
        try:
            with loadable(checkpoint.folder) as folder:
                module, _ = load_model(folder, lazy=True, trust_remote_code=trust_remote_code)
        except Exception as error:
            raise broken(
                checkpoint.folder / "config.json",
                f"mlx-lm cannot build this model from its weights ({describe(error)})",
            ) from error
        if float32:
            # Scales are widened first, so that dequantizing rounds nothing. The second cast is for
            # formats such as MXFP4, which always come out in half precision.
            module.set_dtype(mx.float32)
            dequantize_model(module).set_dtype(mx.float32)
        mx.eval(module.parameters())
        self._module = module
        self.can_batch = type(module).__module__ not in _WRONG_IN_A_BATCH

    def make_cache(self) -> list[Any]:
        return list(make_prompt_cache(self._module))

    def forward(self, tokens: mx.array, cache: list[Any]) -> mx.array:
        logits: mx.array = self._module(tokens, cache=cache)
        return logits
