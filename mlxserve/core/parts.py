"""What a message is made of, besides text.

A dialect names media by its source. The front decodes each source, and a worker sees only pictures,
clips and sounds, whose bytes travel apart from the request.
"""

from typing import Any, Literal

from msgspec import Struct

from mlxserve.core.speech import Segment

Kind = Literal["image", "video", "audio"]


class Source(Struct, frozen=True, tag=True):
    # The part's place in the request, for errors.
    where: str
    # A URL or a path, as a JSON string with its quotes. It is a view of the request's body, so that
    # a large data URI is neither copied nor unescaped on the event loop. An upload is a BytesIO.
    location: Any
    kind: Kind = "image"
    # The location is base64 with no `data:` before it.
    is_base64: bool = False
    # The caller's own name for it. It is part of its identity in caches, and never all of it.
    uuid: str | None = None
    low_detail: bool = False
    fps: float | None = None
    max_frames: int | None = None
    start: float = 0.0
    end: float | None = None


class Picture(Struct, frozen=True, tag=True):
    where: str
    width: int
    height: int
    # Of the size and the RGB bytes.
    digest: bytes
    low_detail: bool
    uuid: str | None = None


class Sound(Struct, frozen=True, tag=True):
    where: str
    # Of all its samples, of which this part is those from `first` to `last`.
    digest: bytes
    first: int
    last: int
    uuid: str | None = None
    # When it begins in its source, in seconds.
    begins: float = 0.0


class Clip(Struct, frozen=True, tag=True):
    where: str
    frames: list[Picture]
    # In seconds from the start of the source.
    times: list[float]
    duration: float
    # Whether the model takes it as video, and not as so many pictures.
    native: bool
    uuid: str | None = None
    # Its sound track, if that is to be transcribed, and then what is said in it.
    sound: Sound | None = None
    speech: list[Segment] = []


Media = Picture | Clip | Sound
Part = str | Source | Media


def digests(item: Media) -> list[bytes]:
    """Of the bytes that a worker needs for it."""
    return [each.digest for each in item.frames] if isinstance(item, Clip) else [item.digest]


class VisionSpec(Struct, frozen=True):
    """What a model's processor takes. Anything larger it would scale down itself."""

    max_pixels: int | None = None
    max_edge: int | None = None
    native_video: bool = False


def kind_of(part: Part) -> str:
    kinds: dict[type, str] = {str: "text", Clip: "video", Sound: "audio"}
    return kinds.get(type(part), "image")
