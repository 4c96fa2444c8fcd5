"""A request for speech from text, and the audio that answers it."""

from typing import Literal

from msgspec import Struct

AudioFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]
# G.711, for telephones, is offered only on a socket.
Encoding = AudioFormat | Literal["mulaw", "alaw"]
# Speech is encoded at this rate whatever the model's own, since OpenAI's `pcm` has no header.
SAMPLE_RATE = 24_000
# Not every family has tokens, so this much sound counts as one. For most, that is a codec frame.
TOKEN_SECONDS = 0.08


class SynthesisRequest(Struct, frozen=True, kw_only=True, tag=True):
    """Text to speak. A worker is sent one sentence of it at a time."""

    text: str
    voice: str | None = None
    speed: float = 1.0
    instructions: str | None = None
    # Every sentence is sampled from it anew, so other requests cannot change the sound.
    seed: int | None = None


class AudioChunk(Struct, frozen=True, tag=True):
    """More of a sentence's speech, as mono 16-bit samples."""

    pcm: bytes
    sample_rate: int
    # The speed that the encoder must apply, since most families cannot vary their own.
    tempo: float
    # Whether the sentence ends here. Only its last chunk may be empty.
    is_last: bool
