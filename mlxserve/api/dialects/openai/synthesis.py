"""/v1/audio/speech and /v1/audio/voices."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from starlette.responses import Response
from starlette.types import ASGIApp

from mlxserve.api.dialects.audio_stream import AudioStream
from mlxserve.api.dialects.options import ModelQuery
from mlxserve.api.server import sse
from mlxserve.api.server.http import HttpCall, json_response
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.voices import read_voices
from mlxserve.protocol.errors import ServeError, field_error
from mlxserve.protocol.notices import notices_field
from mlxserve.protocol.synthesis import (
    SAMPLE_RATE,
    TOKEN_SECONDS,
    AudioFormat,
    SynthesisRequest,
)
from mlxserve.router.router import Router
from mlxserve.router.tasks.gate import require

# About an hour of speech.
MAX_INPUT_CHARACTERS = 50_000
_MAX_INSTRUCTIONS_CHARACTERS = 4096
_MEDIA_TYPES: dict[AudioFormat, bytes] = {
    "mp3": b"audio/mpeg",
    "opus": b"audio/ogg",
    "aac": b"audio/aac",
    "flac": b"audio/flac",
    "wav": b"audio/wav",
    "pcm": b"audio/pcm",
}


class VoiceId(Struct):
    """A voice, as OpenAI's client names a custom one."""

    id: str


class SpeechBody(Struct, kw_only=True):
    """The body of a request for speech."""

    input: str
    model: str | None = None
    voice: str | VoiceId | None = None
    instructions: Annotated[str, Meta(max_length=_MAX_INSTRUCTIONS_CHARACTERS)] | None = None
    speed: Annotated[float, Meta(ge=0.25, le=4)] | None = None
    response_format: AudioFormat | None = None
    stream_format: Literal["audio", "sse"] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None

    def request(self) -> SynthesisRequest:
        return SynthesisRequest(
            text=self.input,
            voice=self.voice.id if isinstance(self.voice, VoiceId) else self.voice,
            speed=self.speed or 1.0,
            instructions=self.instructions,
            seed=self.seed,
        )


async def speech(router: Router, call: HttpCall, body: SpeechBody) -> ASGIApp:
    """Turn text into speech."""
    length = len(body.input)
    if length > MAX_INPUT_CHARACTERS:
        cause = f"has {length} characters, and the limit is {MAX_INPUT_CHARACTERS}"
        raise field_error("input", f"{cause}: send it in parts")
    entry = await router.registry.find_for("tts", body.model)
    audio_format = body.response_format or "mp3"
    stream = AudioStream(router.synthesis.speak(entry, body.request()), audio_format)
    if body.stream_format == "sse":
        return sse.EventStream(_events(stream, length))
    return sse.EventStream(stream.encoded(), None, _MEDIA_TYPES[audio_format])


async def voices(router: Router, call: HttpCall, query: ModelQuery) -> Response:
    """List the voices of a model, or of every model that speaks."""
    listed: list[dict[str, Any]] = []
    if query.model:
        entry = await router.registry.find_for("tts", query.model)
        require(entry, "tts")
        listed = await asyncio.to_thread(_describe_voices, entry)
    else:
        for entry in (await router.registry.rescan()).models:
            # One broken checkpoint must not hide the others' voices.
            with contextlib.suppress(ServeError):
                if entry.task == "tts":
                    listed += await asyncio.to_thread(_describe_voices, entry)
    return json_response({"voices": listed})


def _describe_voices(entry: Entry) -> list[dict[str, Any]]:
    found = read_voices(entry.path)
    return [
        {"id": name, "name": name, "model": entry.id, "default": name == found.default}
        for name in found.names
    ]


async def _events(stream: AudioStream, characters: int) -> AsyncGenerator[bytes, None]:
    is_first = True
    async with contextlib.aclosing(stream.encoded()) as encoded:
        async for content in encoded:
            if content:
                # msgspec writes bytes as base64.
                event = {"type": "speech.audio.delta", "audio": content}
                yield sse.data(event | notices_field() if is_first else event)
                is_first = False
    frames = round(stream.samples / SAMPLE_RATE / TOKEN_SECONDS)
    usage = {
        "input_tokens": characters,
        "output_tokens": frames,
        "total_tokens": characters + frames,
    }
    yield sse.data({"type": "speech.audio.done", "usage": usage})
    yield b"data: [DONE]\n\n"
