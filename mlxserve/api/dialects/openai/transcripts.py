"""A transcript, and OpenAI's formats of it."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from mlxserve.api.dialects.openai.paragraphs import ParagraphWriter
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

Format = Literal["json", "text", "verbose_json", "diarized_json", "srt", "vtt"]
MEDIA_TYPES: dict[Format, str] = {
    "json": "application/json",
    "text": "text/plain",
    "verbose_json": "application/json",
    "diarized_json": "application/json",
    "srt": "text/plain",
    "vtt": "text/vtt",
}
# OpenAI's `seek` counts the frames of Whisper's spectrogram.
_FRAMES_PER_SECOND = 100


def languages_field(codes: list[str]) -> dict[str, Any]:
    """OpenAI's list of the languages that were heard, or no field if they are not known."""
    if not codes:
        return {}
    return {"languages": [{"code": code} for code in codes]}


@dataclass
class TranscriptBuilder:
    """Collects a transcription's events, and renders the result."""

    options: TranscriptionOptions
    format: Format
    # Set to write the text in paragraphs, with the speakers' names.
    paragraphs: ParagraphWriter | None = None
    # Whether the segments of verbose_json keep their words.
    includes_words: bool = False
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

    def take(self, event: Sound | SpeechEvent) -> list[dict[str, Any]]:
        """Add an event, and return what a stream sends for it."""
        match event:
            case Sound():
                self.duration, self.begins = event.last / RATE, event.begins
            case TranscriptDelta():
                return self._add(event)
            case Completed():
                self.language, self.languages = event.language, event.languages
        return []

    def summary(self) -> dict[str, Any]:
        """The fields that a JSON reply and a stream's last event share."""
        return {"text": self.text} | languages_field(self.languages) | notices_field()

    def render(self) -> str:
        if self.format == "text":
            return self.text + "\n"
        if self.format in ("srt", "vtt"):
            return render_subtitles(self.segments, self.format)
        content = self.summary() | {"usage": {"type": "duration", "seconds": self.duration}}
        if self.format != "json":
            content["task"] = "translate" if self.options.translate else "transcribe"
            content["duration"] = self.begins + self.duration
        if self.format == "verbose_json":
            content |= self._verbose()
        if self.format == "diarized_json":
            content["segments"] = [_diarized(*each) for each in enumerate(self.segments)]
        return json.dumps(content, ensure_ascii=False) + "\n"

    def _add(self, delta: TranscriptDelta) -> list[dict[str, Any]]:
        events: list[dict[str, Any]] = []
        new_text = ""
        for segment in delta.segments:
            piece = self._piece(segment)
            self.pieces.append(piece)
            self.segments.append(segment.shifted(self.begins))
            new_text += piece
            if self.format == "diarized_json":
                diarized = _diarized(len(self.segments) - 1, self.segments[-1])
                events += [_delta(piece) | {"segment_id": diarized["id"]}, diarized]
        if new_text and self.format != "diarized_json":
            events.append(_delta(new_text))
        return events

    def _piece(self, segment: Segment) -> str:
        """What the next segment adds to the text."""
        if self.paragraphs is not None:
            return self.paragraphs.add(segment)
        if not self.segments:
            return segment.text.lstrip()
        if segment.speaker != self.segments[-1].speaker:
            return " " + segment.text.lstrip()
        return segment.text

    def _verbose(self) -> dict[str, Any]:
        segments, words = [], []
        for number, segment in enumerate(self.segments):
            fields = msgspec.to_builtins(segment)
            words += fields["words"]
            if not self.includes_words:
                del fields["words"]
            if segment.speaker is None:
                del fields["speaker"]
            seek = int(segment.start * _FRAMES_PER_SECOND)
            segments.append({"id": number, "seek": seek} | fields)
        content = {"language": self.language or "unknown", "segments": segments}
        if self.options.words:
            content["words"] = words
        return content


def _delta(text: str) -> dict[str, Any]:
    return {"type": "transcript.text.delta", "delta": text}


def _diarized(number: int, segment: Segment) -> dict[str, Any]:
    """A segment of diarized_json, which is also the event that streams it."""
    return {
        "type": "transcript.text.segment",
        "id": f"seg_{number}",
        "start": segment.start,
        "end": segment.end,
        "text": segment.text.strip(),
        "speaker": segment.speaker,
    }
