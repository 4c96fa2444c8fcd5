"""A transcript, and OpenAI's five formats of it."""

import html
import json
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from mlxserve.core.parts import Sound
from mlxserve.core.speech import (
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


@dataclass
class TranscriptBuilder:
    """Collects a transcription's events, and renders the result."""

    options: TranscriptionOptions
    duration: float = 0.0
    language: str | None = None
    pieces: list[str] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def take(self, event: Sound | SpeechEvent) -> None:
        match event:
            case Sound():
                self.duration = event.last / RATE
            case TranscriptDelta():
                self.pieces.append(event.text)
                self.segments += event.segments
            case Completed():
                self.language = event.language

    def render(self, format: Format) -> str:
        if format == "text":
            return self.text + "\n"
        if format in ("srt", "vtt"):
            cues = (
                _cue(number, segment, format == "vtt")
                for number, segment in enumerate(self.segments, start=1)
            )
            return "WEBVTT\n\n" * (format == "vtt") + "".join(cues)
        content = {"text": self.text, "usage": {"type": "duration", "seconds": self.duration}}
        verbose = self._verbose() if format == "verbose_json" else {}
        return json.dumps(content | verbose, ensure_ascii=False) + "\n"

    def _verbose(self) -> dict[str, Any]:
        segments = msgspec.to_builtins(self.segments)
        words = [word for segment in segments for word in segment.pop("words")]
        return {
            "task": "translate" if self.options.translate else "transcribe",
            "language": self.language or "unknown",
            "duration": self.duration,
            "segments": [
                {"id": number, "seek": int(segment["start"] * _FRAMES_PER_SECOND)} | segment
                for number, segment in enumerate(segments)
            ],
        } | ({"words": words} if self.options.words else {})


def _cue(number: int, segment: Segment, vtt: bool) -> str:
    """Format a segment as an SRT or WebVTT cue.

    A blank line or an arrow would end the cue, and WebVTT reads `<` and `&` as markup.
    """
    text = " ".join(segment.text.split())
    text = html.escape(text, quote=False) if vtt else text.replace("-->", "\u2192")
    start, end = (_timestamp(time, "." if vtt else ",") for time in (segment.start, segment.end))
    return f"{number}\n" * (not vtt) + f"{start} --> {end}\n{text}\n\n"


def _timestamp(time: float, point: str) -> str:
    seconds, milliseconds = divmod(round(time * 1000), 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{point}{milliseconds:03}"
