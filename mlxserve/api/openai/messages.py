"""OpenAI's chat messages and their parts."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from mlxserve.api.options import required, tool_call, unsupported
from mlxserve.core.errors import ServeError
from mlxserve.core.options import MAX_FPS
from mlxserve.core.parts import Kind, Part, Source
from mlxserve.core.request import Message, ToolCall
from mlxserve.core.settings import MAX_FRAMES

Seconds = Annotated[float, Meta(ge=0)]


class MediaOptions(Struct, kw_only=True):
    """Options for one image, video or recording, given beside its URL or on the part itself."""

    detail: Literal["auto", "low", "high", "original"] | None = None
    fps: Annotated[float, Meta(gt=0, le=MAX_FPS)] | None = None
    max_frames: Annotated[int, Meta(ge=1, le=MAX_FRAMES)] | None = None
    start: Seconds | None = None
    end: Seconds | None = None
    uuid: str | None = None


class MediaUrl(MediaOptions, kw_only=True):
    """The value of `image_url`, `video_url` or `audio_url`."""

    url: Raw


class InputAudio(MediaOptions, kw_only=True):
    """The value of `input_audio`: a recording in base64."""

    data: Raw


_KINDS: dict[str, Kind] = {
    "image_url": "image",
    "video_url": "video",
    "audio_url": "audio",
    "input_audio": "audio",
}


class ContentPart(MediaOptions, kw_only=True):
    """An item of a message's `content`."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: MediaUrl | str | None = None
    video_url: MediaUrl | str | None = None
    audio_url: MediaUrl | str | None = None
    input_audio: InputAudio | None = None

    def neutral(self, where: str) -> Part:
        if self.type not in ("text", "refusal", *_KINDS):
            kinds = ", ".join(["text", *_KINDS])
            raise unsupported(where, f": only {kinds} parts are, and this is {self.type!r}")
        value: MediaUrl | InputAudio | str | None = getattr(self, self.type)
        if value is None:
            raise required(f"{where}.{self.type}")
        if isinstance(value, str):
            if self.type in ("text", "refusal"):
                return value
            value = MediaUrl(url=Raw(msgspec.json.encode(value)))
        return self._source(where, value)

    def _source(self, where: str, media: MediaUrl | InputAudio) -> Source:
        start, end = media.start or self.start or 0.0, self.end if media.end is None else media.end
        if end is not None and end <= start:
            raise ServeError(f"`{where}`: `end` must be after `start`", field=where)
        return Source(
            where=where,
            location=memoryview(media.url if isinstance(media, MediaUrl) else media.data),
            kind=_KINDS[self.type],
            is_base64=isinstance(media, InputAudio),
            uuid=media.uuid or self.uuid,
            low_detail=(media.detail or self.detail) == "low",
            fps=media.fps or self.fps,
            max_frames=media.max_frames or self.max_frames,
            start=start,
            end=end,
        )


class CalledFunction(Struct):
    """The name and arguments of an earlier tool call."""

    name: str
    arguments: str | dict[str, Any] | None = None


class ChatCall(Struct):
    """An item of an assistant message's `tool_calls`."""

    function: CalledFunction
    id: str | None = None

    def neutral(self) -> ToolCall:
        return tool_call(self.id, self.function.name, self.function.arguments)


class ChatMessage(Struct):
    """An item of `messages`."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ChatCall] | None = None
    tool_call_id: str | None = None
    function_call: Any = None

    def neutral(self, where: str) -> Message:
        if self.role == "function" or self.function_call:
            raise unsupported(where, " in the form of `functions`: use `tools`")
        if self.content is None and self.role not in ("assistant", "tool"):
            raise required(f"{where}.content")
        parts: list[Part]
        if isinstance(self.content, list):
            parts = [
                part.neutral(f"{where}.content[{index}]") for index, part in enumerate(self.content)
            ]
        else:
            parts = [self.content or ""]
        calls = [call.neutral() for call in self.tool_calls or [] if self.role == "assistant"]
        reasoning = self.reasoning_content or self.reasoning
        return Message(self.role, parts, self.name, reasoning, calls, self.tool_call_id)
