"""The adapter over mlx-vlm's models. A picture's features take the place of its tokens."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from cachetools import LRUCache
from mlx_vlm.models.cache import make_prompt_cache
from mlx_vlm.quant_utils import dequantize_model
from mlx_vlm.utils import get_model_and_args, load_model

from mlxserve.models.arrays import bytes_in
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.interface import Row
from mlxserve.models.loading import load_weights, trusts_padding
from mlxserve.models.placement import Placement
from mlxserve.models.positions import Positions, arrangement, row_positions
from mlxserve.models.processor import Processor, convert
from mlxserve.protocol.errors import Fault, ServeError

# What `get_input_embeddings` may return. A family that needs anything else is refused, not guessed.
_UNDERSTOOD = {
    "inputs_embeds",
    "per_layer_inputs",
    "visual_pos_masks",
    "deepstack_visual_embeds",
    "position_ids",
    "rope_deltas",
}


def has_family(checkpoint: Checkpoint) -> bool:
    """Whether mlx-vlm has this architecture as a model that generates text."""
    if "model_file" in checkpoint.config:
        return True
    try:
        architecture, _ = get_model_and_args(checkpoint.config)
    except ValueError:
        return False
    # It also has encoders, detectors and image generators.
    return hasattr(getattr(architecture, "Model", None), "get_input_embeddings")


@dataclass(frozen=True)
class Features:
    """What the encoder makes of a picture or a sound: a row for each placeholder token."""

    embeddings: mx.array
    # Qwen3-VL adds these to the outputs of its first layers.
    deepstack: list[mx.array]


class VisionModel:
    """A `Model` from mlx-vlm. Given a processor, it takes media too, and caches their features."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        float32: bool,
        trusted: bool,
        processor: Processor | None,
        feature_bytes: int,
    ) -> None:
        self.module = load_weights(checkpoint, float32, trusted, load_model, dequantize_model)
        self.language_model = self.module.language_model
        self._placeholders = list(processor.placeholders) if processor else []
        self._features: LRUCache[int, Features] = LRUCache(feature_bytes, bytes_in)
        self._arrange = arrangement(self.module)
        self.supplies_positions = self._arrange is not None
        self.can_batch = trusts_padding(self.module)

    def make_cache(self) -> list[Any]:
        return list(make_prompt_cache(self.language_model))

    def trim_encoder_cache(self, size: int) -> int:
        while self._features.currsize > size:
            self._features.popitem()
        return int(self._features.currsize)

    def encode_next(self, row: Row, count: int) -> bool:
        return any(self._encode(item) for item in row.within(count))

    def forward(self, tokens: mx.array, cache: list[Any], rows: list[Row]) -> mx.array:
        count = tokens.shape[1]
        # Our cache's mask gives a picture its attention. Gemma 3 would build one more.
        options: dict[str, Any] = {"has_image_tokens": False}
        if rows[0].within(count):
            options |= self._embed(tokens, rows[0])
        if self._arrange:
            # Without these, the model would use positions that it kept from some other sequence.
            positions = np.stack([self._positions(row, count) for row in rows], 1)
            options["position_ids"] = mx.array(self._arrange(positions))
        logits: mx.array = self.language_model(tokens, cache=cache, **options).logits
        return logits

    def _embed(self, tokens: mx.array, row: Row) -> dict[str, Any]:
        """The model's arguments for a pass that has features in the place of some tokens."""
        count = tokens.shape[1]
        slots, parts = [], []
        for item in row.within(count):
            self._encode(item)
            places = item.layout.slots + item.start - row.start
            first, last = np.searchsorted(places, [0, count]).tolist()
            slots += places[first:last].tolist()
            features = item.inputs.features
            parts.append([rows[first:last] for rows in (features.embeddings, *features.deepstack)])
        if not slots:
            return {}
        pictures, *deepstack = (mx.concatenate(list(rows)) for rows in zip(*parts, strict=True))
        text = self.module.get_input_embeddings(tokens, None)
        text.inputs_embeds[0, mx.array(slots)] = pictures
        options = {"inputs_embeds": text.inputs_embeds}
        if text.per_layer_inputs is not None:
            options["per_layer_inputs"] = text.per_layer_inputs
        if deepstack:
            options["visual_pos_masks"] = mx.array([np.isin(np.arange(count), slots).tolist()])
            options["deepstack_visual_embeds"] = deepstack
            if isinstance(text.deepstack_visual_embeds, mx.array):
                # Qwen3-Omni wants them for every token, as [row, token, layer, width].
                dense = mx.zeros_like(text.deepstack_visual_embeds)
                dense[0, mx.array(slots)] = mx.stack(deepstack, axis=1)
                options["deepstack_visual_embeds"] = dense
        return options

    def _positions(self, row: Row, count: int) -> Positions:
        for item in row.media:
            if item.layout.positions is None and item.start < row.start + count:
                self._encode(item)
        return row_positions(row, count)

    def _encode(self, placement: Placement) -> bool:
        """Give an item its features. Returns whether the encoder had to run."""
        layout, source = placement.layout, placement.inputs
        if source.features is None and (
            layout.positions is not None or not self.supplies_positions
        ):
            source.features = self._features.get(layout.key)
        if source.features is not None:
            return False

        inputs = convert(source.get(), np.ndarray, mx.array)
        tokens, pixels = inputs.pop("input_ids"), inputs.pop("pixel_values", None)
        mask = inputs.pop("attention_mask", None)
        output = self.module.get_input_embeddings(tokens, pixels, mask=mask, **inputs)
        extra = {
            name for name, value in output.to_dict().items() if value is not None
        } - _UNDERSTOOD
        ids = np.array(tokens[0])
        # A negative id stands for all the rows that the model inserts there.
        inserted = layout.length - 1 if ids.min() < 0 else 0
        if extra or output.inputs_embeds.shape[1] != len(ids) + inserted:
            raise ServeError("this family takes pictures in a way of its own", Fault.UNSUPPORTED)
        slots = layout.slots + np.argmax(np.isin(ids, self._placeholders) | (ids < 0))
        deepstack = output.deepstack_visual_embeds
        if isinstance(deepstack, mx.array) and deepstack.ndim == 4:
            deepstack = deepstack[0, mx.array(slots)].swapaxes(0, 1)
        features = Features(
            output.inputs_embeds[0, mx.array(slots)], [] if deepstack is None else list(deepstack)
        )
        mx.eval(features.embeddings, features.deepstack)
        if self.supplies_positions:
            positions = output.position_ids
            grids = inputs.get("image_grid_thw"), inputs.get("video_grid_thw")
            if positions is None and any(grid is not None for grid in grids):
                # GLM-4V keeps them on the model, and does not return them.
                positions, _ = self.language_model.get_rope_index(tokens, *grids, mask)
            elif positions is None:
                # MiniCPM counts a picture's tokens as it does text.
                positions = mx.arange(len(ids))
            positions = mx.broadcast_to(positions, (3, *tokens.shape))
            own = np.array(positions[:, 0, slots[0].item() : slots[-1].item() + 1])
            layout.positions = (own - slots[0]).astype(np.int32)
            layout.shift = int(layout.positions.max()) + 1 - layout.length
        source.features = features
        if bytes_in(features) <= self._features.maxsize:
            self._features[layout.key] = features
        return True
