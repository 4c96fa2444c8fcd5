"""A realtime session's settings, in the shape that its events give them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from mlxserve.api.dialects import options
from mlxserve.api.dialects.options import Choice, Count, Temperature
from mlxserve.api.dialects.responses.tools import ResponseTool, Toolset
from mlxserve.protocol.request import Effort, Tools
from mlxserve.protocol.transcription import TranscriptionOptions

_G711_RATE = 8000

Milliseconds = Annotated[int, Meta(ge=0, le=10_000)]
SessionType = Literal["transcription", "realtime"]
Eagerness = Literal["low", "medium", "high", "auto"]


class AudioFormat(Struct, frozen=True):
    """The encoding of audio on the socket."""

    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Annotated[int, Meta(ge=8000, le=192_000)] = 24_000

    @property
    def sample_rate(self) -> int:
        """The rate in effect. G.711 has a fixed one, whatever `rate` says."""
        return self.rate if self.type == "audio/pcm" else _G711_RATE

    @property
    def bytes_per_second(self) -> int:
        return 2 * self.rate if self.type == "audio/pcm" else _G711_RATE

    def to_json(self) -> dict[str, Any]:
        if self.type == "audio/pcm":
            return {"type": self.type, "rate": self.rate}
        return {"type": self.type}


class TranscriptionConfig(Struct, frozen=True):
    """The speech model, and the hints for it."""

    model: str | None = None
    language: str | None = None
    languages: list[str] | None = None
    prompt: str | None = None
    keywords: list[str] | None = None

    def options(self) -> TranscriptionOptions:
        return TranscriptionOptions(
            language=self.language,
            languages=self.languages or [],
            prompt=self.prompt,
            keywords=self.keywords or [],
            live=True,
        )


class TurnDetection(Struct, frozen=True):
    """How the end of a turn is found, and what it sets off in a conversation."""

    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.5
    prefix_padding_ms: Milliseconds = 300
    silence_duration_ms: Milliseconds = 500
    eagerness: Eagerness = "auto"
    create_response: bool = True
    interrupt_response: bool = True

    def to_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self)
        if self.type == "server_vad":
            del fields["eagerness"]
        else:
            del fields["threshold"], fields["prefix_padding_ms"], fields["silence_duration_ms"]
        return fields


class AudioInputConfig(Struct, frozen=True):
    """The settings of the client's audio."""

    format: AudioFormat = AudioFormat()
    transcription: TranscriptionConfig = TranscriptionConfig()
    turn_detection: TurnDetection | None = None


class AudioOutputConfig(Struct, frozen=True):
    """The settings of the server's speech. `model` is our own, and names the model that speaks."""

    format: AudioFormat = AudioFormat()
    model: str | None = None
    voice: str | None = None
    speed: Annotated[float, Meta(ge=0.25, le=4)] = 1.0


class AudioConfig(Struct, frozen=True):
    """The settings of audio in both directions."""

    input: AudioInputConfig = AudioInputConfig()
    output: AudioOutputConfig = AudioOutputConfig()


class ReasoningConfig(Struct, frozen=True):
    """How much the chat model reasons."""

    effort: Effort | None = None


class SessionConfig(Struct, frozen=True):
    """All that `session.update` can change. A transcription session uses only `audio.input`."""

    type: SessionType
    audio: AudioConfig
    model: str | None = None
    instructions: str | None = None
    output_modalities: Annotated[list[Literal["text", "audio"]], Meta(min_length=1)] = (
        msgspec.field(default_factory=lambda: ["audio"])
    )
    tools: list[ResponseTool] = []
    tool_choice: Choice | ResponseTool = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Count | Literal["inf"] = "inf"
    temperature: Temperature | None = None
    reasoning: ReasoningConfig = ReasoningConfig()
    # OpenAI's object for this only tunes how much is dropped.
    truncation: Literal["auto", "disabled"] | dict[str, Any] = "auto"

    @classmethod
    def opening(
        cls, kind: SessionType, model: str | None, rate: int, detects_turns: bool
    ) -> "SessionConfig":
        """The settings that a session starts with. `model` is the one in its address."""
        detection = TurnDetection() if detects_turns else None
        if kind == "transcription":
            heard = AudioInputConfig(AudioFormat(rate=rate), TranscriptionConfig(model), detection)
            return cls(kind, AudioConfig(heard))
        heard = AudioInputConfig(AudioFormat(rate=rate), turn_detection=detection)
        return cls(kind, AudioConfig(heard), model)

    @property
    def is_conversation(self) -> bool:
        return self.type == "realtime"

    @property
    def wants_audio(self) -> bool:
        return "audio" in self.output_modalities

    def neutral_tools(self) -> Tools:
        toolset = Toolset.of(self.tools)
        if isinstance(self.tool_choice, str):
            choice, only, parallel = self.tool_choice, [], self.parallel_tool_calls
        else:
            choice, only, parallel = "required", [self.tool_choice.name or ""], False
        return options.tools(toolset.offered, choice, only, parallel, toolset.missing)

    def to_json(self, session_id: str) -> dict[str, Any]:
        heard, spoken = self.audio.input, self.audio.output
        audio_input = {
            "format": heard.format.to_json(),
            "transcription": msgspec.to_builtins(heard.transcription),
            "turn_detection": heard.turn_detection.to_json() if heard.turn_detection else None,
        }
        if not self.is_conversation:
            return {
                "id": session_id,
                "object": "realtime.transcription_session",
                "type": self.type,
                "audio": {"input": audio_input},
            }
        # Some clients' types refuse a null, or a field that they do not know, even if it is null.
        audio_input["transcription"] = _without_nulls(audio_input["transcription"])
        audio_output = _without_nulls(msgspec.to_builtins(spoken))
        audio_output["format"] = spoken.format.to_json()
        return _without_nulls(msgspec.to_builtins(self)) | {
            "id": session_id,
            "object": "realtime.session",
            "audio": {"input": audio_input, "output": audio_output},
            "output_modalities": ["audio"] if self.wants_audio else ["text"],
        }


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
