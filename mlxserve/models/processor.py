"""The adapter over mlx-vlm's processors. Each image, video or audio part is processed alone."""

import contextlib
import copy
import functools
import io
import re
import statistics
import threading
from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx
import numpy as np
from cachetools import LRUCache
from msgspec.structs import replace
from PIL import Image

from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.detect import placeholder
from mlxserve.hub.checkpoint.model_config import media_config
from mlxserve.models.checkpoint import loadable
from mlxserve.models.placement import EncoderInputs, Inputs, MediaLayout, key_for
from mlxserve.protocol.errors import field_error, plain_cause
from mlxserve.protocol.parts import Clip, Media, Picture, Sound, VisionSpec, digests, kind_of

# Layouts are remembered up to this many tokens in all, at about 50 bytes a token.
_CACHED_TOKENS = 500_000
# Low detail, in the terms of the processors that would otherwise enlarge a small picture.
_LOW_DETAIL = {
    "do_image_splitting": False,
    "do_pan_and_scan": False,
    "max_soft_tokens": 70,
    "dynamic_max_num": 1,
}
# These families' vision towers also embed the tokens around a picture.
_EMBEDDED_FRAMES = {
    "gemma3n": ("eoi_token_id",),
    "oxr": ("vision_start_token_id", "vision_end_token_id"),
}
_SAMPLE_EDGE = 64
_MIN_AUDIO_SAMPLES = 1600
# MiniCPM numbers a prompt's pictures. Processed alone, each is the first.
_PICTURE_NUMBER = "<image_id>{}</image_id>"
# FastVLM's processor writes one negative id, where its model inserts a row for each such square.
_INSERTED_PATCH_EDGE = 64


class Processor:
    """Turns media into a model's inputs, and its marker into placeholder tokens."""

    def __init__(self, checkpoint: Checkpoint, trusted: bool) -> None:
        from mlx_vlm.utils import get_model_and_args, load_processor

        config, family = checkpoint.config, checkpoint.config["model_type"]
        # DeepSeek's processors print as they load.
        with (
            loadable(checkpoint.folder, trusted) as folder,
            contextlib.redirect_stdout(io.StringIO()),
        ):
            # Importing the architecture is what registers its processor.
            get_model_and_args(config, folder, trusted)
            inner: Any = load_processor(folder, add_detokenizer=False, trust_remote_code=trusted)
        self._inner, self._low_detail = inner, _low_detail_copy(inner)
        # Rarely, the engine's thread has to process a picture too.
        self._lock = threading.Lock()
        self._layouts: LRUCache[int, MediaLayout] = LRUCache(_CACHED_TOKENS, _cache_size)

        ids = (
            placeholder("image", config),
            placeholder("audio", config),
            media_config(config).get("video_token_id"),
            *map(config.get, _EMBEDDED_FRAMES.get(family, ())),
        )
        self.placeholders = frozenset(token for token in ids if token is not None)
        self._names_placeholder = ids[0] is not None
        self._inserts_rows = type(inner).__name__ == "FastVLMProcessor"
        # The start token's text, if the processor begins a prompt with one.
        self.opening = ""
        attention = (config.get("text_config") or {}).get("use_bidirectional_attention")
        self.bidirectional = family == "gemma3" or attention == "vision"
        self.smolvlm_video = family == "smolvlm"
        self._qwen_video = family.startswith("qwen") and getattr(inner, "video_processor", None)
        self.writes_timestamps = False
        # The text that stands for one item of each kind that it takes.
        self.markers: dict[str, str] = {}

    @property
    def vision_spec(self) -> VisionSpec:
        """How large an image the front should send, and whether video is native."""
        native = self.smolvlm_video or "video" in self.markers
        image_processor = getattr(self._inner, "image_processor", None)
        untimed = "video" in self.markers and not self.writes_timestamps
        max_pixels, max_edge = _largest_picture(image_processor)
        return VisionSpec(max_pixels, max_edge, native_video=native, untimed_video=untimed)

    def detect_markers(self, kind: str, template_markers: Mapping[str, str]) -> None:
        """Find the marker for "image" or "audio", by trying each candidate on a sample."""
        self._find_marker(kind, template_markers)
        if kind == "image" and self._qwen_video:
            self.writes_timestamps = "seconds" in self._find_marker("video", template_markers).text

    def describe(
        self, item: Media, content: Mapping[bytes, bytes]
    ) -> tuple[MediaLayout, EncoderInputs]:
        """Work out how a media part lies in a prompt, and how to get its inputs.

        Content that was seen before is not processed now, since its features are likely cached.
        """
        key = _content_key(item)
        pixels = {digest: content[digest] for digest in digests(item)}
        source = EncoderInputs(lambda: self._process(item, pixels), sum(map(len, pixels.values())))
        layout = self._layouts.get(key)
        if layout:
            return layout, source
        try:
            inputs = source.processed = source.process()
        except Exception as error:
            cause = f": the model's processor rejected it ({plain_cause(error)})"
            raise field_error(item.where, cause) from error
        layout = self._layouts[key] = self._layout(key, inputs)
        return layout, source

    def placeholder_text(self, item: Media) -> str:
        """What a part's marker expands to. Only its size matters, so a blank one is processed."""
        content: dict[bytes, bytes] = {}

        def blank(picture: Picture) -> Picture:
            digest = b"%dx%d" % (picture.width, picture.height)
            content[digest] = _zeros(3 * picture.width * picture.height)
            return replace(picture, digest=digest)

        if isinstance(item, Sound):
            item = replace(item, digest=b"", first=0, last=item.last - item.first)
            content[b""] = _zeros(2 * item.last)
        elif isinstance(item, Clip):
            item = replace(item, frames=list(map(blank, item.frames)))
        else:
            item = blank(item)
        layout, _ = self.describe(item, content)
        return layout.text

    def expansion(self, layout: MediaLayout, index: int) -> str:
        """The text that takes the place of a marker, for the item at this index in its prompt."""
        return layout.text.replace(_PICTURE_NUMBER.format(0), _PICTURE_NUMBER.format(index))

    def joined(self, pieces: list[str]) -> str:
        """Join a prompt's text and its expansions, as the processor would have written them."""
        text = "".join(pieces)
        if type(self._inner).__name__ != "Idefics2Processor":
            return text
        # Adjacent pictures share the token between them, and a space parts the last from a word.
        frame = str(self._inner.fake_image_token)
        return re.sub(rf"{frame}(?=[^\s<])", f"{frame} ", text.replace(2 * frame, frame))

    def _process(self, item: Media, content: Mapping[bytes, bytes]) -> Inputs:
        from mlx_vlm.utils import prepare_inputs

        options = _processor_arguments(item, content) | {"prompts": self.markers[kind_of(item)]}
        low = isinstance(item, Picture) and item.low_detail
        with self._lock:
            inputs = prepare_inputs(
                self._low_detail if low else self._inner, padding=False, **options
            )
        return dict(convert(inputs, mx.array, _to_numpy))

    def _layout(self, key: int, inputs: Inputs) -> MediaLayout:
        tokenizer = self._inner.tokenizer
        tokens = inputs["input_ids"][0]
        if self._inserts_rows:
            height, width = np.array(inputs["pixel_values"].shape[-2:]) // _INSERTED_PATCH_EDGE
            tokens = np.full(height * width, self._stand_in())
        slots = np.flatnonzero(np.isin(tokens, list(self.placeholders)))
        if not len(slots) or tokens.min() < 0:
            raise ValueError("it gave the picture no placeholder tokens")
        if tokens[0] == tokenizer.bos_token_id:
            tokens = tokens[1:]
        text = tokenizer.decode(tokens.tolist(), clean_up_tokenization_spaces=False)
        return MediaLayout(key, text, slots - slots[0])

    def _stand_in(self) -> int:
        """A token for the rows that a model inserts. Its embedding is never used."""
        tokenizer = self._inner.tokenizer
        token: int = tokenizer.get_added_vocab().get("<image>", tokenizer.pad_token_id)
        return token

    def _find_marker(self, kind: str, template_markers: Mapping[str, str]) -> MediaLayout:
        """Keep the first candidate that the processor expands, and return that expansion."""
        token = getattr(self._inner, f"{kind}_token", None)
        start, end = "<|vision_start|>", "<|vision_end|>"
        framed = start in self._inner.tokenizer.get_added_vocab() and f"{start}{token}{end}"
        candidates = [template_markers.get(kind), framed, token]
        failure: Exception = ValueError(f"it names no {kind} token")
        if kind == "image":
            candidates += [getattr(self._inner, "boi_token", None), "<image>"]
        for marker in filter(None, candidates):
            self.markers[kind] = str(marker)
            try:
                return self._probe(kind)
            except Exception as error:
                failure = error
        self.markers.pop(kind, None)
        raise failure

    def _probe(self, kind: str) -> MediaLayout:
        picture = Picture("", _SAMPLE_EDGE, _SAMPLE_EDGE, b"", low_detail=True)
        samples: dict[str, Media] = {
            "image": picture,
            "video": Clip("", [picture] * 2, [0, 1], 2, native=True),
            "audio": Sound("", b"", 0, _MIN_AUDIO_SAMPLES),
        }
        item = samples[kind]
        inputs = self._process(item, {b"": bytes(3 * _SAMPLE_EDGE**2)})
        if kind == "image":
            self._learn_tokens(inputs["input_ids"][0].tolist())
        return self._layout(0, inputs)

    def _learn_tokens(self, sample: list[int]) -> None:
        """Read from a picture's tokens what config.json does not say."""
        tokenizer = self._inner.tokenizer
        self.opening = tokenizer.bos_token if sample[0] == tokenizer.bos_token_id else ""
        if not self._names_placeholder:
            repeated = self._stand_in() if self._inserts_rows else statistics.mode(sample)
            if repeated not in tokenizer.added_tokens_decoder:
                raise ValueError("it gave the picture no placeholder tokens")
            self.placeholders |= {repeated}


def convert(value: Any, kind: type, to: Callable[[Any], Any]) -> Any:
    """Convert every array of one kind in nested dicts and lists.

    Arrays cross between threads as NumPy's, because MLX's belong to the thread that made them.
    """
    if isinstance(value, dict):
        return {key: convert(item, kind, to) for key, item in value.items()}
    if isinstance(value, list):
        return [convert(item, kind, to) for item in value]
    return to(value) if isinstance(value, kind) else value


def _to_numpy(array: mx.array) -> Any:
    # NumPy has no bfloat16.
    return np.array(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array)


def _processor_arguments(item: Media, content: Mapping[bytes, bytes]) -> dict[str, Any]:
    from mlx_vlm.utils import VideoMetadata

    if isinstance(item, Sound):
        samples = np.frombuffer(content[item.digest], "<i2")[item.first : item.last]
        # A shorter scrap would get no token at all.
        samples = np.pad(samples, (0, max(_MIN_AUDIO_SAMPLES - len(samples), 0)))
        return {"audio": [samples.astype(np.float32) / 32768]}
    frames = item.frames if isinstance(item, Clip) else [item]
    images = [
        Image.frombytes("RGB", (frame.width, frame.height), content[frame.digest])
        for frame in frames
    ]
    if isinstance(item, Picture):
        return {"images": images}
    # Times are given as frame numbers and a rate, so any time fits a rate of 1,000.
    numbers = [round(time * 1000) for time in item.times]
    gaps = len(numbers) - 1
    # The library takes the sampled rate to be the frames over the clip's whole length.
    span = round((numbers[-1] - numbers[0]) * len(numbers) / gaps) if gaps else 500
    return {
        "videos": [np.array(images).transpose(0, 3, 1, 2)],
        "video_metadata": [VideoMetadata(max(span, 1), 1000, numbers)],
    }


def _content_key(item: Media) -> int:
    """The key that stands for this content in the prefix cache."""
    options = [getattr(item, name, None) for name in ("times", "low_detail", "first", "last")]
    return key_for(repr((item.uuid, options, digests(item))))


@functools.lru_cache(maxsize=1)
def _zeros(size: int) -> bytes:
    return bytes(size)


def _cache_size(layout: MediaLayout) -> int:
    return min(layout.length, _CACHED_TOKENS)


def _low_detail_copy(processor: Any) -> Any:
    if not hasattr(processor, "image_processor"):
        return processor
    low = copy.copy(processor)
    low.image_processor = copy.copy(processor.image_processor)
    for name, value in _LOW_DETAIL.items():
        current = getattr(low.image_processor, name, None)
        if current:
            setattr(low.image_processor, name, min(current, value))
    return low


def _largest_picture(image_processor: Any) -> tuple[int | None, int | None]:
    """The largest image that a processor uses, as (pixels, longer side).

    Qwen's `longest_edge` is a count of pixels too.
    """
    pixels = getattr(image_processor, "max_pixels", None)
    if pixels:
        return int(pixels), None
    size: Any = getattr(image_processor, "size", None)
    return None, size.get("longest_edge") if hasattr(size, "get") else None
