"""What a message is made of, besides text.

A dialect names media by its source. The front decodes each source, and a worker sees only pictures
and clips, whose pixels travel apart from the request.
"""

from typing import Any

from msgspec import Struct


class Source(Struct, frozen=True, tag=True):
    # The part's place in the request, for errors.
    where: str
    # A URL or a path, as a JSON string with its quotes. It is a view of the request's body, so that
    # a large data URI is neither copied nor unescaped on the event loop.
    location: Any
    is_video: bool = False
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


class Clip(Struct, frozen=True, tag=True):
    where: str
    frames: list[Picture]
    # In seconds from the start of the source.
    times: list[float]
    duration: float
    # Whether the model takes it as video, and not as so many pictures.
    native: bool


Visual = Picture | Clip
Part = str | Source | Visual


class Sight(Struct, frozen=True):
    """What a model's processor takes. Anything larger it would scale down itself."""

    max_pixels: int | None
    max_edge: int | None
    native_video: bool
