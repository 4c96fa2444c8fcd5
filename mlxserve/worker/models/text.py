"""The adapter over mlx-lm's text models."""

import importlib.util
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import MODEL_REMAPPING, dequantize_model, load_model

from mlxserve.worker.engine.model import Row
from mlxserve.worker.models.checkpoint import Checkpoint
from mlxserve.worker.models.loading import load_weights, trusts_padding


def knows(checkpoint: Checkpoint) -> bool:
    family = checkpoint.config["model_type"]
    name = MODEL_REMAPPING.get(family, family)
    return "." not in name and importlib.util.find_spec(f"mlx_lm.models.{name}") is not None


class TextModel:
    def __init__(self, checkpoint: Checkpoint, float32: bool, trusted: bool) -> None:
        self._module = load_weights(checkpoint, float32, trusted, _load, dequantize_model)
        self.can_batch = trusts_padding(self._module)

    def make_cache(self) -> list[Any]:
        return list(make_prompt_cache(self._module))

    def encode_next(self, row: Row, count: int) -> bool:
        return False

    def forward(self, tokens: mx.array, cache: list[Any], rows: list[Row]) -> mx.array:
        logits: mx.array = self._module(tokens, cache=cache)
        return logits


def _load(*arguments: Any, **options: Any) -> Any:
    return load_model(*arguments, **options)[0]
