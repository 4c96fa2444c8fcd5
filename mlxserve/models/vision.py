"""The adapter over mlx-vlm's models. A picture's features take the place of its tokens."""

import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from cachetools import LRUCache
from mlx_vlm.models.cache import make_prompt_cache
from mlx_vlm.quant_utils import dequantize_model
from mlx_vlm.utils import load_model

from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.models import seams
from mlxserve.models.arrays import arrays_in, bytes_in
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
    # Some hand back the padding mask that they were given.
    "attention_mask",
}


@dataclass(frozen=True)
class Features:
    """What the encoder makes of a picture or a sound: a row for each placeholder token."""

    embeddings: mx.array
    # Qwen3-VL adds these to the outputs of its first layers.
    deepstack: list[mx.array]
    # What is left to evaluate, in order: the outputs of the tower's layers, and then the above.
    stages: deque[list[mx.array]]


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
        self._tower_layers = _tower_layers(self.module)
        self._arrange = arrangement(self.module)
        self.supplies_positions = self._arrange is not None
        self.can_batch = trusts_padding(self.module)

    def make_cache(self) -> list[Any]:
        return list(make_prompt_cache(self.language_model))

    def trim_encoder_cache(self, size: int) -> int:
        while self._features.currsize > size:
            self._features.popitem()
        return int(self._features.currsize)

    def encode_media(self, row: Row, seconds: float) -> bool:
        """The tower is evaluated a layer at a time, so the engine can go on between its layers."""
        deadline = time.perf_counter() + seconds
        has_worked = False
        for item in row.media_in_pass():
            features = self._features_of(item)
            if not features.stages:
                continue
            has_worked = True
            while features.stages:
                mx.eval(features.stages.popleft())
                if features.stages and time.perf_counter() > deadline:
                    return True
            if bytes_in(features) <= self._features.maxsize:
                self._features[item.layout.key] = features
        return has_worked

    def forward(self, tokens: mx.array, cache: list[Any], rows: list[Row]) -> mx.array:
        # Our cache's mask gives a picture its attention. Gemma 3 would build one more.
        options: dict[str, Any] = {"has_image_tokens": False}
        options |= self._embed(tokens, rows)
        if self._arrange:
            # Without these, the model would use positions that it kept from some other sequence.
            positions = np.concatenate([self._positions(row) for row in rows], axis=1)
            options["position_ids"] = mx.array(self._arrange(positions.reshape(3, *tokens.shape)))
        logits: mx.array = self.language_model(tokens, cache=cache, **options).logits
        return logits

    def _embed(self, tokens: mx.array, rows: list[Row]) -> dict[str, Any]:
        """The model's arguments that put features in the place of some tokens, if any."""
        slots, parts = [], []
        first_token = 0
        for row in rows:
            for item in row.media_in_pass():
                places = item.layout.slots + item.start - row.start
                first, last = np.searchsorted(places, [0, row.num_tokens]).tolist()
                slots += (first_token + places[first:last]).tolist()
                features = self._features_of(item)
                parts.append(
                    [own[first:last] for own in (features.embeddings, *features.deepstack)]
                )
            first_token += row.num_tokens
        if not slots:
            return {}
        pictures, *deepstack = (mx.concatenate(list(own)) for own in zip(*parts, strict=True))
        text = self.module.get_input_embeddings(tokens.reshape(1, -1), None)
        text.inputs_embeds[0, mx.array(slots)] = pictures
        options = {"inputs_embeds": text.inputs_embeds.reshape(*tokens.shape, -1)}
        if text.per_layer_inputs is not None:
            per_token = text.per_layer_inputs.shape[2:]
            options["per_layer_inputs"] = text.per_layer_inputs.reshape(*tokens.shape, *per_token)
        if deepstack:
            is_picture = np.isin(np.arange(tokens.size), slots).reshape(tokens.shape)
            options["visual_pos_masks"] = mx.array(is_picture.tolist())
            options["deepstack_visual_embeds"] = deepstack
            if isinstance(text.deepstack_visual_embeds, mx.array):
                # Qwen3-Omni wants them for every token, as [row, token, layer, width].
                dense = mx.zeros_like(text.deepstack_visual_embeds)
                dense[0, mx.array(slots)] = mx.stack(deepstack, axis=1)
                options["deepstack_visual_embeds"] = dense
        return options

    def _positions(self, row: Row) -> Positions:
        for item in row.media:
            if item.layout.positions is None and item.start < row.start + row.num_tokens:
                self._features_of(item)
        return row_positions(row)

    def _features_of(self, item: Placement) -> Features:
        """An item's features, which may still be lazy. Its layout has its positions afterwards."""
        has_positions = item.layout.positions is not None or not self.supplies_positions
        if item.inputs.features is None and has_positions:
            item.inputs.features = self._features.get(item.layout.key)
        if item.inputs.features is None:
            item.inputs.features = self._build_features(item)
        features: Features = item.inputs.features
        return features

    def _build_features(self, item: Placement) -> Features:
        """Build the encoder's graph, and evaluate none of it."""
        layout, source = item.layout, item.inputs
        inputs = convert(source.get(), np.ndarray, mx.array)
        tokens, pixels = inputs.pop("input_ids"), inputs.pop("pixel_values", None)
        mask = inputs.pop("attention_mask", None)
        stages: deque[list[mx.array]] = deque()
        with seams.observed(self._tower_layers, lambda _, state: stages.append(arrays_in(state))):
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
        embeddings = output.inputs_embeds[0, mx.array(slots)]
        features = Features(embeddings, [] if deepstack is None else list(deepstack), stages)
        # The features stand for the last layer, since some families do not use that one.
        if stages:
            stages.pop()
        stages.append([embeddings, *features.deepstack])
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
        return features


def _tower_layers(module: Any) -> list[Any]:
    """The layers of the encoders: the modules in lists, outside the language model."""
    decoder = {id(inner) for inner in module.language_model.modules()}
    layers = []
    for name, inner in module.named_modules():
        if name.rpartition(".")[2].isdigit() and callable(inner) and id(inner) not in decoder:
            layers.append(inner)
    return layers
