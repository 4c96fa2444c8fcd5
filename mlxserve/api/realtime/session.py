"""A session's settings, as its events state them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from mlxserve.api.http import decode
from mlxserve.core.speech import TranscriptionOptions

_G711_RATE = 8000
_OLD_FORMATS = {"pcm16": "audio/pcm", "g711_ulaw": "audio/pcmu", "g711_alaw": "audio/pcma"}

Milliseconds = Annotated[int, Meta(ge=0, le=10_000)]


class SoundFormat(Struct, frozen=True):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Annotated[int, Meta(ge=8000, le=192_000)] = 24_000

    @property
    def true_rate(self) -> int:
        return self.rate if self.type == "audio/pcm" else _G711_RATE


class Transcription(Struct, frozen=True):
    model: str | None = None
    language: str | None = None
    prompt: str | None = None

    def listening(self) -> TranscriptionOptions:
        return TranscriptionOptions(language=self.language, prompt=self.prompt, live=True)


class TurnDetection(Struct, frozen=True):
    type: Literal["server_vad"] = "server_vad"
    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.5
    prefix_padding_ms: Milliseconds = 300
    silence_duration_ms: Milliseconds = 500


class Session(Struct, frozen=True):
    format: SoundFormat
    transcription: Transcription = Transcription()
    turn_detection: TurnDetection | None = None

    def updated(self, session: dict[str, Any]) -> "Session":
        """What is left out keeps its value. The beta's flat names are understood too."""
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
                merged[key] = (merged.get(key) or {}) | value
            elif value is not None or key == "turn_detection":
                merged[key] = value
        return decode(msgspec.json.encode(merged), Session)

    def shown(self, session_id: str) -> dict[str, Any]:
        settings = msgspec.to_builtins(self)
        if self.format.type != "audio/pcm":
            del settings["format"]["rate"]
        return {
            "id": session_id,
            "object": "realtime.transcription_session",
            "type": "transcription",
            "audio": {"input": settings},
        }
