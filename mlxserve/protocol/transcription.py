"""The options of a transcription, and the events that answer it.

Every transcription is a session: audio is appended, a commit ends an *item*, and each item gets its
text and then Completed. A file is one item. Items are numbered from 0, and a commit or a clear
opens the next.
"""

from msgspec import Struct
from msgspec.structs import replace

# Audio is sent and stored as mono, 16-bit samples at this rate.
RATE = 16_000
SAMPLE_BYTES = 2


class TranscriptionOptions(Struct, frozen=True, kw_only=True):
    """How a speech model is to transcribe."""

    translate: bool = False
    language: str | None = None
    # The languages that it may be in. Empty for any.
    languages: list[str] = []
    prompt: str | None = None
    # Words or phrases to expect.
    keywords: list[str] = []
    temperature: float = 0.0
    # Time each word. A model that cannot refuses the first, and ignores the second.
    words: bool = False
    words_if_supported: bool = False
    # Stream text while an item is still open, and give its commit priority.
    live: bool = False
    # The samples, in order, at which the speaker changes. No segment spans one. The second list
    # is for a model that cannot time words, whose segments could not be split later.
    cuts: list[int] = []
    cuts_if_no_words: list[int] = []
    # Finish a file's first window before the others join the batch, for a client that streams.
    early_text: bool = False
    # A health check: run the model even though the audio holds no speech.
    is_probe: bool = False


class Word(Struct, frozen=True):
    """One word of a transcript, timed in seconds."""

    word: str
    start: float
    end: float


class Segment(Struct, frozen=True):
    """A stretch of a transcript, timed in seconds."""

    start: float
    end: float
    text: str
    words: list[Word] = []
    # Whisper's own statistics, for OpenAI's verbose format.
    tokens: list[int] = []
    temperature: float = 0.0
    avg_logprob: float = 0.0
    compression_ratio: float = 0.0
    no_speech_prob: float = 0.0
    # Who says it. A diarization model answers with segments that have only this and their times.
    speaker: str | None = None

    def shifted(self, seconds: float) -> "Segment":
        """This segment and its words, that much later, to the millisecond."""

        def shift(time: float) -> float:
            return round(time + seconds, 3)

        words = [Word(word.word, shift(word.start), shift(word.end)) for word in self.words]
        return replace(self, start=shift(self.start), end=shift(self.end), words=words)


class TranscriptDelta(Struct, frozen=True, tag=True):
    """More of an item's text. For a file, it comes with its segments."""

    item: int
    text: str
    segments: list[Segment]


class Completed(Struct, frozen=True, tag=True):
    """An item's transcript is complete."""

    item: int
    # The name of the first language that was heard, and the codes of them all.
    language: str | None
    languages: list[str] = []
    # How much of the stream so far was audible, and yet skipped as holding no speech.
    skipped_seconds: float = 0.0


class Progress(Struct, frozen=True, tag=True):
    """How many of the samples sent so far have been processed."""

    samples: int


class Preview(Struct, frozen=True, tag=True):
    """How the open item would end, if it were committed after this many samples in all."""

    samples: int
    # The words that follow the item's deltas so far.
    text: str


SpeechEvent = TranscriptDelta | Completed | Progress | Preview
