"""OpenAI's chat messages and their parts."""

from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec
from msgspec import UNSET, Meta, Raw, Struct

from mlxserve.api.dialects.content import (
    History,
    Undecoded,
    by_content,
    is_string,
    role,
    uploaded_file,
)
from mlxserve.api.dialects.options import required, tool_call
from mlxserve.protocol.clock import CLOCK_FORMS, parse_clock
from mlxserve.protocol.errors import field_error
from mlxserve.protocol.parts import Kind, Part, Source
from mlxserve.protocol.request import Message, ToolCall
from mlxserve.router.tasks.earlier_media import left_out
from mlxserve.settings.declared import MAX_FRAMES
from mlxserve.settings.types import MAX_FPS

T = TypeVar("T")
Seconds = Annotated[float, Meta(ge=0)]


class MediaOptions(Struct, kw_only=True):
    """Options for one image, video or recording, given beside its URL or on the part itself."""

    detail: Literal["auto", "low", "high", "original"] | None = None
    fps: Annotated[float, Meta(gt=0, le=MAX_FPS)] | None = None
    max_frames: Annotated[int, Meta(ge=1, le=MAX_FRAMES)] | None = None
    sampling: Literal["scenes", "even"] | None = None
    sound: bool | None = None
    start: Seconds | str | None = None
    end: Seconds | str | None = None
    track: Annotated[int, Meta(ge=1)] | None = None
    uuid: str | None = None


class MediaUrl(MediaOptions, kw_only=True):
    """The value of `image_url`, `video_url` or `audio_url`."""

    url: Raw


class InputAudio(MediaOptions, kw_only=True):
    """The value of `input_audio`: a recording in base64."""

    data: Raw


class File(Struct):
    """The value of `file`: a PDF or a text file, as a data URI or in base64."""

    file_data: Undecoded = UNSET
    file_id: str | None = None
    filename: str | None = None

    def neutral(self, where: str) -> Part:
        if is_string(self.file_data):
            location = memoryview(self.file_data)
            return Source(where, location, "document", is_base64=True, name=self.filename)
        if not self.file_id:
            raise required(f"{where}.file.file_data")
        return uploaded_file(self.filename)


PartType = Literal[
    "text",
    "input_text",
    "output_text",
    "refusal",
    "image_url",
    "video_url",
    "audio_url",
    "input_audio",
    "file",
    # Mistral's part, which names a document as the others name their media.
    "document_url",
    "left_out",
]
CHAT_HISTORY = History(
    lists={"messages": None},
    blocks=frozenset(get_args(PartType)),
    silent=frozenset({"thinking", "redacted_thinking", "reasoning"}),
)
_KINDS: dict[str, Kind] = {
    "image_url": "image",
    "video_url": "video",
    "audio_url": "audio",
    "input_audio": "audio",
    "document_url": "document",
}


class ContentPart(MediaOptions, kw_only=True):
    """An item of a message's `content`."""

    type: PartType
    text: str | None = None
    refusal: str | None = None
    image_url: MediaUrl | str | None = None
    video_url: MediaUrl | str | None = None
    audio_url: MediaUrl | str | None = None
    document_url: MediaUrl | str | None = None
    input_audio: InputAudio | None = None
    file: File | None = None
    document_name: str | None = None

    def neutral(self, where: str) -> Part:
        # Text is in `text`. Every other part has its value in a field that is named as its type.
        field = self.type if self.type in ("refusal", "file", *_KINDS) else "text"
        value: MediaUrl | InputAudio | File | str | None = getattr(self, field)
        if value is None:
            raise required(f"{where}.{field}")
        if isinstance(value, File):
            return value.neutral(where)
        if isinstance(value, str):
            if self.type not in _KINDS:
                return value
            value = MediaUrl(url=Raw(msgspec.json.encode(value)))
        return by_content(self._source(where, value))

    def _source(self, where: str, media: MediaUrl | InputAudio) -> Source:
        """Make the media's source. Options beside its URL override those on the part."""
        start = _seconds(where, "start", _first_given(media.start, self.start)) or 0.0
        end = _seconds(where, "end", _first_given(media.end, self.end))
        fps, sampling = media.fps or self.fps, media.sampling or self.sampling
        if fps and sampling == "scenes":
            raise field_error(where, ': `fps` asks for even frames, and `sampling` is "scenes"')
        if end is not None and end <= start:
            raise field_error(where, ": `end` must be after `start`")
        return Source(
            where=where,
            location=memoryview(media.url if isinstance(media, MediaUrl) else media.data),
            kind=_KINDS[self.type],
            is_base64=isinstance(media, InputAudio),
            uuid=media.uuid or self.uuid,
            low_detail=(media.detail or self.detail) == "low",
            fps=fps,
            sampling=sampling,
            sound=_first_given(media.sound, self.sound),
            max_frames=media.max_frames or self.max_frames,
            start=start,
            end=end,
            track=media.track or self.track,
            name=self.document_name,
        )


def _first_given(first: T | None, second: T | None) -> T | None:
    return second if first is None else first


def _seconds(where: str, name: str, time: float | str | None) -> float | None:
    if not isinstance(time, str):
        return time
    seconds = parse_clock(time)
    if seconds is None:
        raise field_error(where, f": `{name}` must be {CLOCK_FORMS}, and is {time[:40]!r}")
    return seconds


class CalledFunction(Struct):
    """The name and arguments of an earlier tool call."""

    name: str
    arguments: str | dict[str, Any] | None = None


class CalledCustomTool(Struct):
    """The name and input of an earlier call to a custom tool."""

    name: str
    input: str = ""


class ChatCall(Struct):
    """An item of an assistant message's `tool_calls`."""

    type: str | None = None
    id: str | None = None
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None

    def neutral(self, where: str) -> list[ToolCall]:
        """Translate the call. One of an unknown type gives an empty list."""
        if self.function:
            return [tool_call(self.id, self.function.name, self.function.arguments)]
        if self.custom:
            return [tool_call(self.id, self.custom.name, {"input": self.custom.input})]
        kind = self.type or "function"
        if kind in ("function", "custom"):
            raise required(f"{where}.{kind}")
        left_out(f"a call of the type {kind[:60]!r}")
        return []


def neutral_calls(calls: list[ChatCall] | None, where: str) -> list[ToolCall]:
    """Translate the `tool_calls` of the message at `where`."""
    return [
        call
        for index, given in enumerate(calls or [])
        for call in given.neutral(f"{where}.tool_calls[{index}]")
    ]


class ChatMessage(Struct):
    """An item of `messages`."""

    role: str
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    audio: Any = None
    tool_calls: list[ChatCall] | None = None
    tool_call_id: str | None = None
    # With the role `function`, the form that calls had before `tools`.
    function_call: CalledFunction | None = None

    def neutral(self, where: str) -> Message:
        speaker = "tool" if self.role.lower() == "function" else role(self.role, where)
        if self.content is None and speaker not in ("assistant", "tool"):
            raise required(f"{where}.content")
        reasoning = self.reasoning_content or self.reasoning
        parts = self._parts(where)
        calls = self._calls(where) if speaker == "assistant" else []
        return Message(speaker, parts, self.name, reasoning, calls, self.tool_call_id)

    def _parts(self, where: str) -> list[Part]:
        if isinstance(self.content, list):
            return [
                part.neutral(f"{where}.content[{index}]") for index, part in enumerate(self.content)
            ]
        text = self.content or self.refusal or ""
        if self.audio and not text:
            return [left_out("a spoken answer")]
        return [text]

    def _calls(self, where: str) -> list[ToolCall]:
        if self.function_call and not self.tool_calls:
            return neutral_calls([ChatCall(function=self.function_call)], where)
        return neutral_calls(self.tool_calls, where)
