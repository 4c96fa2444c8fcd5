"""The parts of a message: text, images, video, audio and documents.

A dialect gives each media part as a Source. The front decodes it into a Picture, a Clip or a Sound,
or a document into text and Pictures, and a worker sees only those. Their bytes are sent separately
from the request.
"""

from typing import Any, Literal

from msgspec import Struct

from mlxserve.protocol.transcription import Segment

Kind = Literal["image", "video", "audio", "document"]
_NOUNS = {"image": "a picture", "video": "a clip", "audio": "a sound", "document": "a document"}


class Source(Struct, frozen=True, tag=True):
    """A media part that has not been fetched or decoded yet."""

    # The part's path in the request, for error messages.
    where: str
    # A URL or a path, as a JSON string with its quotes. It is a view of the request's body, so that
    # a large data URI is neither copied nor unescaped on the event loop. An upload is a BytesIO.
    location: Any
    kind: Kind = "image"
    # The location is base64 with no `data:` before it.
    is_base64: bool = False
    # The caller's own id for it. Cache keys include it, but never rely on it alone.
    uuid: str | None = None
    low_detail: bool = False
    fps: float | None = None
    max_frames: int | None = None
    sampling: Literal["scenes", "even"] | None = None
    # Whether a clip's speech is transcribed. None leaves that to the settings.
    sound: bool | None = None
    start: float = 0.0
    end: float | None = None
    # The only audio track to hear, counted from 1.
    track: int | None = None
    # Also look for a speaker in each of its channels and tracks.
    by_channel: bool = False
    # A document's file name or title.
    name: str | None = None
    # It is part of a conversation's history, so if it cannot be read it is left out.
    optional: bool = False

    @property
    def label(self) -> str:
        """What a notice calls it."""
        return self.name[:200] if self.name else _NOUNS[self.kind]

    @property
    def subject(self) -> str:
        """What an error calls it: its field, and then its name if it has one."""
        if self.name:
            return f"`{self.where}` ({self.label})"
        return f"`{self.where}`"


class Picture(Struct, frozen=True, tag=True):
    """A decoded image, or one frame of a video."""

    where: str
    width: int
    height: int
    # A hash of the size and the RGB bytes.
    digest: bytes
    low_detail: bool
    uuid: str | None = None


class ChannelTurn(Struct, frozen=True):
    """One person's turn, in a recording that has a channel for each. Its positions are samples."""

    # A hash of that channel's samples.
    digest: bytes
    # The channel's place, not counting those that only copy or mix the others.
    speaker: int
    # The audio to transcribe, which takes in the quiet around the turn.
    first: int
    last: int
    # Where the person is heard.
    heard_first: int
    heard_last: int


class Sound(Struct, frozen=True, tag=True):
    """A range of samples from decoded audio."""

    where: str
    # A hash of the whole recording. This part is its samples from `first` to `last`.
    digest: bytes
    first: int
    last: int
    uuid: str | None = None
    # When it begins in its source, in seconds.
    begins: float = 0.0
    # In order, if its source was `by_channel` and has a channel for each speaker.
    turns: list[ChannelTurn] = []


class Clip(Struct, frozen=True, tag=True):
    """A decoded video: its chosen frames, and what is said in it."""

    where: str
    frames: list[Picture]
    # In seconds from the start of the source.
    times: list[float]
    duration: float
    # Whether the model takes it as video, rather than as separate images.
    native: bool
    uuid: str | None = None
    # The times of the frames that each stand for a distinct scene, the most important first.
    scene_times: list[float] = []
    # How many distinct scenes it has, if they were looked for.
    num_scenes: int | None = None
    speech: list[Segment] = []


Media = Picture | Clip | Sound
Part = str | Source | Media


def digests(item: Media) -> list[bytes]:
    """The digests of the payloads that a worker needs for this part."""
    return [frame.digest for frame in item.frames] if isinstance(item, Clip) else [item.digest]


class VisionSpec(Struct, frozen=True):
    """What a model's processor accepts. It would scale anything larger down itself."""

    max_pixels: int | None = None
    max_edge: int | None = None
    native_video: bool = False
    # Its video format has no timestamps, and so takes only evenly spaced frames.
    untimed_video: bool = False


def kind_of(part: Part) -> str:
    kinds: dict[type, str] = {str: "text", Clip: "video", Sound: "audio"}
    return kinds.get(type(part), "image")
