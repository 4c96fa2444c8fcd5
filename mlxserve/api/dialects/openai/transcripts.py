"""A transcript, and OpenAI's five formats of it."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from mlxserve.api.dialects.openai.subtitles import render_subtitles
from mlxserve.protocol.notices import notices_field
from mlxserve.protocol.parts import Sound
from mlxserve.protocol.transcription import (
    RATE,
    Completed,
    Segment,
    SpeechEvent,
    TranscriptDelta,
    TranscriptionOptions,
)

Format = Literal["json", "text", "verbose_json", "srt", "vtt"]
MEDIA_TYPES = {"json": "application/json", "verbose_json": "application/json", "vtt": "text/vtt"}
# OpenAI's `seek` counts the frames of Whisper's spectrogram.
_FRAMES_PER_SECOND = 100


def languages_field(codes: list[str]) -> dict[str, Any]:
    """OpenAI's list of the languages that were heard, or no field if they are not known."""
    return {"languages": [{"code": code} for code in codes]} if codes else {}


@dataclass
class TranscriptBuilder:
    """Collects a transcription's events, and renders the result."""

    options: TranscriptionOptions
    # The seconds of sound, and the time in its file at which it begins.
    duration: float = 0.0
    begins: float = 0.0
    language: str | None = None
    languages: list[str] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def take(self, event: Sound | SpeechEvent) -> None:
        match event:
            case Sound():
                self.duration, self.begins = event.last / RATE, event.begins
            case TranscriptDelta():
                self.pieces.append(event.text)
                self.segments += [segment.shifted(self.begins) for segment in event.segments]
            case Completed():
                self.language, self.languages = event.language, event.languages

    def summary(self) -> dict[str, Any]:
        """The fields that a JSON reply and a stream's last event share."""
        return {"text": self.text} | languages_field(self.languages) | notices_field()

    def render(self, format: Format) -> str:
        if format == "text":
            return self.text + "\n"
        if format in ("srt", "vtt"):
            return render_subtitles(self.segments, format)
        content = self.summary() | {"usage": {"type": "duration", "seconds": self.duration}}
        verbose = self._verbose() if format == "verbose_json" else {}
        return json.dumps(content | verbose, ensure_ascii=False) + "\n"

    def _verbose(self) -> dict[str, Any]:
        segments = msgspec.to_builtins(self.segments)
        words = [word for segment in segments for word in segment["words"]]
        if not self.options.words_if_supported:
            for segment in segments:
                del segment["words"]
        return {
            "task": "translate" if self.options.translate else "transcribe",
            "language": self.language or "unknown",
            "duration": self.begins + self.duration,
            "segments": [
                {"id": number, "seek": int(segment["start"] * _FRAMES_PER_SECOND)} | segment
                for number, segment in enumerate(segments)
            ],
        } | ({"words": words} if self.options.words else {})
