"""What is asked of a speech model, and what it answers.

All transcription is one conversation: sound goes in, a commit ends an *item*, and each item gets
its text and then Completed. A file is one item. Items are numbered from 0, and a commit or a clear
opens the next.
"""

from msgspec import Struct

# Sound travels and is kept as mono, 16-bit samples at this rate.
RATE = 16_000
SAMPLE_BYTES = 2


class TranscriptionOptions(Struct, frozen=True, kw_only=True):
    translate: bool = False
    language: str | None = None
    prompt: str | None = None
    temperature: float = 0.0
    words: bool = False
    # Text is wanted while an item is still open, and a commit is urgent.
    live: bool = False
    # The model must run, though the sound is no speech.
    is_probe: bool = False


class Word(Struct, frozen=True):
    word: str
    start: float
    end: float


class Segment(Struct, frozen=True):
    start: float
    end: float
    text: str
    words: list[Word] = []
    # Whisper's own measures, for OpenAI's verbose format.
    tokens: list[int] = []
    temperature: float = 0.0
    avg_logprob: float = 0.0
    compression_ratio: float = 0.0
    no_speech_prob: float = 0.0


class TranscriptDelta(Struct, frozen=True, tag=True):
    """More of an item's text. A file's comes with its segments."""

    item: int
    text: str
    segments: list[Segment]


class Completed(Struct, frozen=True, tag=True):
    item: int
    language: str | None


class Progress(Struct, frozen=True, tag=True):
    """How many of all the samples sent are done with."""

    samples: int


SpeechEvent = TranscriptDelta | Completed | Progress
