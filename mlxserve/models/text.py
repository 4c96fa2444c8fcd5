"""The adapter over mlx-lm's text models."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import dequantize_model, load_model

from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.quantization import why_unreadable
from mlxserve.models.interface import Row
from mlxserve.models.loading import Alter, build_lazily, load_weights, trusts_padding
from mlxserve.protocol.errors import Fault, ServeError


def build(checkpoint: Checkpoint, trusted: bool) -> Any:
    """The library's module, with weights that have not been read."""
    return build_lazily(checkpoint, trusted, load_module)


class TextModel:
    """A `Model` that takes only tokens."""

    supplies_positions = False

    def __init__(
        self, checkpoint: Checkpoint, float32: bool, trusted: bool, alter: Alter | None = None
    ) -> None:
        # The verdict on a vision model is mlx-vlm's. With shards, it comes here.
        cause = why_unreadable(checkpoint.folder, checkpoint.config, "mlx_lm")
        if cause:
            raise ServeError(f"this model cannot run: {cause}", Fault.UNSUPPORTED, "model")
        self.language_model = load_weights(
            checkpoint, float32, trusted, load_module, _dequantize, alter
        )
        self.can_batch = trusts_padding(self.language_model)

    def make_cache(self) -> list[Any]:
        return list(make_prompt_cache(self.language_model))

    def trim_encoder_cache(self, size: int) -> int:
        return 0

    def encode_media(self, row: Row, seconds: float) -> bool:
        return False

    def forward(self, tokens: mx.array, cache: list[Any], rows: list[Row]) -> mx.array:
        logits: mx.array = self.language_model(tokens, cache=cache)
        return logits


def _dequantize(module: Any) -> Any:
    # mlx-lm would drop NVFP4's second scale, and with it the weights' meaning.
    scaled = any("global_scale" in layer for layer in module.modules())
    return module if scaled else dequantize_model(module)


def load_module(*arguments: Any, **options: Any) -> Any:
    return load_model(*arguments, **options)[0]
