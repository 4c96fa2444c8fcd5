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
from mlxserve.models.loading import Alter, load_weights, trusts_padding
from mlxserve.models.lora.adapted import adapted_pass
from mlxserve.models.placement import Inputs, Placement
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
# These families' processors give each picture arrays of its own, so several can be stacked.
# Qwen's video format already takes all of a clip's frames in one pass.
_STACKING_FAMILIES = {"smolvlm", "idefics3", "gemma3"}
# On a GPU, small pictures share a pass of the tower up to this many pixels, as four of SmolVLM's
# frames do. That saves launching and awaiting each layer for each. A CPU would gain nothing.
_SHARED_PASS_PIXELS = 2**20

# An item's key, and that of the adapter which changed the encoder, if one did.
_FeatureKey = tuple[int, str | None]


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
        alter: Alter | None = None,
    ) -> None:
        self.module = load_weights(
            checkpoint, float32, trusted, load_model, dequantize_model, alter
        )
        self.language_model = self.module.language_model
        self._placeholders = list(processor.placeholders) if processor else []
        self._features: LRUCache[_FeatureKey, Features] = LRUCache(feature_bytes, bytes_in)
        self._tower_layers = _tower_layers(self.module)
        self.shared_pass_pixels = 0
        if mx.default_device() == mx.gpu:
            self.shared_pass_pixels = _SHARED_PASS_PIXELS
        self._can_stack = checkpoint.config["model_type"] in _STACKING_FAMILIES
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
            features = self._features_of(item, row)
            if features.stages:
                has_worked = True
            while features.stages:
                mx.eval(features.stages.popleft())
                if features.stages and time.perf_counter() > deadline:
                    return True
            key = _feature_key(item, row)
            if key not in self._features and bytes_in(features) <= self._features.maxsize:
                self._features[key] = features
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
        slots: list[int] = []
        # For each item, its rows of the embeddings and of each deepstack layer.
        parts = []
        first_token = 0
        for row in rows:
            for item in row.media_in_pass():
                places = item.layout.slots + item.start - row.start
                first, last = np.searchsorted(places, [0, row.num_tokens]).tolist()
                slots += (first_token + places[first:last]).tolist()
                features = self._features_of(item, row)
                layers = [features.embeddings, *features.deepstack]
                parts.append([layer[first:last] for layer in layers])
            first_token += row.num_tokens
        if not slots:
            return {}
        pictures, *deepstack = (mx.concatenate(list(layer)) for layer in zip(*parts, strict=True))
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
                self._features_of(item, row)
        return row_positions(row)

    def _features_of(self, item: Placement, row: Row) -> Features:
        """An item's features, which may still be lazy. Its layout has its positions afterwards.

        Others of its row's may be encoded along with it.
        """
        has_positions = item.layout.positions is not None or not self.supplies_positions
        if item.inputs.features is None and has_positions:
            item.inputs.features = self._features.get(_feature_key(item, row))
        if item.inputs.features is None:
            later = [other for other in row.media if other.start > item.start]
            group = [item, *self._companions(item, later, row)]
            with adapted_pass([row], (1, row.num_tokens)):
                all_features = self._build_features(group)
            for member, features in zip(group, all_features, strict=True):
                member.inputs.features = features
                # Equal frames are encoded once, however small the cache is.
                for other in later:
                    if other.layout is member.layout:
                        other.inputs.features = features
        result: Features = item.inputs.features
        return result

    def _companions(self, item: Placement, later: list[Placement], row: Row) -> list[Placement]:
        """The next pictures of the same shape that are still to be encoded, if they fit a pass."""
        if not self._can_stack or not self.shared_pass_pixels:
            return []
        pixels = item.inputs.get()["pixel_values"]
        room = self.shared_pass_pixels // (pixels.size // 3) - 1
        companions: dict[int, Placement] = {}
        for other in later:
            key = other.layout.key
            is_cached = _feature_key(other, row) in self._features
            if key == item.layout.key or is_cached or other.inputs.features is not None:
                continue
            if len(companions) >= room or other.inputs.get()["pixel_values"].shape != pixels.shape:
                break
            companions.setdefault(key, other)
        return list(companions.values())

    def _build_features(self, items: list[Placement]) -> list[Features]:
        """Build the graph of one pass of the encoder, and evaluate none of it."""
        each = [item.inputs.get() for item in items]
        inputs = convert(_stacked(each), np.ndarray, mx.array)
        tokens, pixels = inputs.pop("input_ids"), inputs.pop("pixel_values", None)
        mask = inputs.pop("attention_mask", None)
        stages: deque[list[mx.array]] = deque()
        with seams.observed(self._tower_layers, lambda _, state: stages.append(arrays_in(state))):
            output = self.module.get_input_embeddings(tokens, pixels, mask=mask, **inputs)
        returned = {name for name, value in output.to_dict().items() if value is not None}
        # A negative id stands for all the rows that the model inserts there.
        num_inserted = items[0].layout.length - 1 if each[0]["input_ids"].min() < 0 else 0
        is_longer = output.inputs_embeds.shape[1] != tokens.shape[1] + num_inserted
        if is_longer or not returned <= _UNDERSTOOD:
            raise ServeError("this family takes pictures in a way of its own", Fault.UNSUPPORTED)

        # The features stand for the last layer, since some families do not use that one.
        if stages:
            stages.pop()
        stages.append([])
        all_features = []
        first_token = 0
        for item, item_inputs in zip(items, each, strict=True):
            ids = item_inputs["input_ids"][0]
            first_slot = np.argmax(np.isin(ids, self._placeholders) | (ids < 0))
            slots = item.layout.slots + first_token + first_slot
            first_token += len(ids)
            deepstack = output.deepstack_visual_embeds
            if isinstance(deepstack, mx.array) and deepstack.ndim == 4:
                deepstack = deepstack[0, mx.array(slots)].swapaxes(0, 1)
            embeddings = output.inputs_embeds[0, mx.array(slots)]
            features = Features(embeddings, [] if deepstack is None else list(deepstack), stages)
            stages[-1] += [embeddings, *features.deepstack]
            all_features.append(features)
            if self.supplies_positions:
                positions = self._encoder_positions(output.position_ids, tokens, mask, inputs)
                own = np.array(positions[:, 0, slots[0].item() : slots[-1].item() + 1])
                item.layout.positions = (own - slots[0]).astype(np.int32)
                item.layout.shift = int(item.layout.positions.max()) + 1 - item.layout.length
        return all_features

    def _encoder_positions(
        self, returned: mx.array | None, tokens: mx.array, mask: mx.array | None, inputs: Inputs
    ) -> mx.array:
        """The M-RoPE positions [3, 1, length] of an item that is a prompt by itself."""
        grids = inputs.get("image_grid_thw"), inputs.get("video_grid_thw")
        if returned is not None:
            positions = returned
        elif any(grid is not None for grid in grids):
            # GLM-4V keeps them on the model, and does not return them.
            positions, _ = self.language_model.get_rope_index(tokens, *grids, mask)
        else:
            # MiniCPM counts a picture's tokens as it does text.
            positions = mx.arange(tokens.shape[1])
        return mx.broadcast_to(positions, (3, *tokens.shape))


def _feature_key(item: Placement, row: Row) -> _FeatureKey:
    if row.adapter and row.adapter.changes_encoders:
        return item.layout.key, row.adapter.key
    return item.layout.key, None


def _stacked(each: list[Inputs]) -> Inputs:
    """Join pictures' inputs into those of one prompt that holds them all."""
    if len(each) == 1:
        return dict(each[0])
    stacked = {}
    for name in each[0]:
        # Pixels are listed by picture, and everything else by token.
        axis = 0 if name.startswith("pixel") else 1
        stacked[name] = np.concatenate([inputs[name] for inputs in each], axis)
    return stacked


def _tower_layers(module: Any) -> list[Any]:
    """The layers of the encoders: the modules in lists, outside the language model."""
    decoder = {id(inner) for inner in module.language_model.modules()}
    layers = []
    for name, inner in module.named_modules():
        if name.rpartition(".")[2].isdigit() and callable(inner) and id(inner) not in decoder:
            layers.append(inner)
    return layers
