"""A realtime session's settings, in the shape that its events give them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from mlxserve.api.server.decoding import decode
from mlxserve.protocol.transcription import TranscriptionOptions

_G711_RATE = 8000
_OLD_FORMATS = {"pcm16": "audio/pcm", "g711_ulaw": "audio/pcmu", "g711_alaw": "audio/pcma"}

Milliseconds = Annotated[int, Meta(ge=0, le=10_000)]


class AudioFormat(Struct, frozen=True):
    """The encoding of the client's audio."""

    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Annotated[int, Meta(ge=8000, le=192_000)] = 24_000

    @property
    def sample_rate(self) -> int:
        """The rate in effect. G.711 has a fixed one, whatever `rate` says."""
        return self.rate if self.type == "audio/pcm" else _G711_RATE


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
    """The settings of voice activity detection."""

    type: Literal["server_vad"] = "server_vad"
    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.5
    prefix_padding_ms: Milliseconds = 300
    silence_duration_ms: Milliseconds = 500


class SessionConfig(Struct, frozen=True):
    """All that `session.update` can change."""

    format: AudioFormat
    transcription: TranscriptionConfig = TranscriptionConfig()
    turn_detection: TurnDetection | None = None

    def updated(self, session: dict[str, Any]) -> "SessionConfig":
        """Return these settings with an update merged in. The beta's flat names work too."""
        old_format = session.get("input_audio_format")
        changes = {
            "format": old_format and {"type": _OLD_FORMATS.get(str(old_format), old_format)},
            "transcription": session.get("input_audio_transcription"),
        } | {key: session[key] for key in session.keys() & {"turn_detection"}}
        audio = session.get("audio")
        if isinstance(audio, dict) and isinstance(audio.get("input"), dict):
            changes |= audio["input"]
        merged = msgspec.to_builtins(self)
        for key, value in changes.items():
            if isinstance(value, dict):
                if key == "transcription" and value.keys() & {"language", "languages"}:
                    # They are two forms of one setting, so either replaces the other.
                    merged[key] |= {"language": None, "languages": None}
                merged[key] = (merged.get(key) or {}) | value
            elif value is not None or key == "turn_detection":
                merged[key] = value
        return decode(msgspec.json.encode(merged), SessionConfig)

    def to_json(self, session_id: str) -> dict[str, Any]:
        settings = msgspec.to_builtins(self)
        if self.format.type != "audio/pcm":
            del settings["format"]["rate"]
        return {
            "id": session_id,
            "object": "realtime.transcription_session",
            "type": "transcription",
            "audio": {"input": settings},
        }
