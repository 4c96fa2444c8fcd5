"""/v1/audio/transcriptions, /v1/audio/translations and /v1/audio/subtitles."""

import asyncio
import contextlib
import io
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.responses import Response
from starlette.types import ASGIApp

from mlxserve.api.dialects.openai.subtitles import SubtitleFormat, render_subtitles
from mlxserve.api.dialects.openai.transcripts import MEDIA_TYPES, Format, TranscriptBuilder
from mlxserve.api.dialects.options import unsupported
from mlxserve.api.server import sse
from mlxserve.api.server.decoding import decode
from mlxserve.api.server.form import read_form
from mlxserve.api.server.http import HttpCall
from mlxserve.protocol.errors import field_error
from mlxserve.protocol.notices import notices_header
from mlxserve.protocol.parts import Sound, Source
from mlxserve.protocol.transcription import (
    Segment,
    SpeechEvent,
    TranscriptDelta,
    TranscriptionOptions,
)
from mlxserve.router.router import Router

_LISTS = ("timestamp_granularities", "include", "languages", "keywords")
# SubRip has two digits for the hours.
_MAX_SECONDS = 100 * 3600 - 1


class AudioBody(Struct, kw_only=True):
    """The fields of a transcription's form, other than the file."""

    model: str | None = None
    language: str | None = None
    languages: list[str] = []
    prompt: str | None = None
    keywords: list[str] = []
    track: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=1)] | None = None
    response_format: Format = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = []
    include: list[str] = []
    stream: bool = False

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "AudioBody":
        """Validate form fields, whose numbers and booleans come as text."""
        return decode(msgspec.json.encode(fields), cls, strict=False)

    def options(self, translate: bool) -> TranscriptionOptions:
        """Translate the fields, refusing those that do not go together."""
        words = "word" in self.timestamp_granularities
        if set(self.include) - {"words"}:
            raise unsupported("include")
        if self.include and self.response_format != "verbose_json":
            raise field_error("include", "needs the format verbose_json")
        if words and self.response_format != "verbose_json":
            cause = "needs the format verbose_json"
            raise field_error("timestamp_granularities", cause)
        if self.stream and self.response_format not in ("json", "text"):
            raise field_error("stream", "needs the format json or text")
        return TranscriptionOptions(
            translate=translate,
            language=self.language,
            languages=self.languages,
            prompt=self.prompt,
            keywords=self.keywords,
            temperature=self.temperature or 0.0,
            words=words,
            words_if_supported=bool(self.include) or self.response_format in ("srt", "vtt"),
        )


class SubtitlesBody(Struct, kw_only=True):
    """A transcript to make subtitles of, as `verbose_json` gives it."""

    segments: list[Segment]
    response_format: SubtitleFormat = "srt"


def audio_source(file: str | io.BytesIO, track: int | None) -> Source:
    """Return the source for an upload, or for a recording at a path, a URL or a data URI."""
    location = memoryview(msgspec.json.encode(file)) if isinstance(file, str) else file
    return Source("file", location, "audio", track=track)


async def transcriptions(router: Router, call: HttpCall) -> ASGIApp:
    """Transcribe a recording."""
    return await _answer(router, call, translate=False)


async def translations(router: Router, call: HttpCall) -> ASGIApp:
    """Translate a recording into English text."""
    return await _answer(router, call, translate=True)


async def subtitles(router: Router, call: HttpCall, body: SubtitlesBody) -> Response:
    """Make subtitles of a transcript that the client holds. No model runs."""
    for index, segment in enumerate(body.segments):
        spans = [(segment.start, segment.end), *((word.start, word.end) for word in segment.words)]
        if not all(0 <= time <= _MAX_SECONDS for span in spans for time in span):
            cause = f"has a time outside 0 to {_MAX_SECONDS} seconds"
            raise field_error(f"segments[{index}]", cause)
    text = await asyncio.to_thread(render_subtitles, body.segments, body.response_format)
    return Response(text, media_type=MEDIA_TYPES.get(body.response_format, "text/plain"))


async def _answer(router: Router, call: HttpCall, translate: bool) -> ASGIApp:
    form = await read_form(call)
    files = form.pop("file", [])
    if len(files) != 1:
        raise field_error("file", "is required, once")
    fields: dict[str, str | list[str]] = {}
    for name, values in form.items():
        if texts := [value for value in values if value and isinstance(value, str)]:
            fields[name] = texts if name in _LISTS else texts[-1]
    body = AudioBody.of(fields)
    source = audio_source(files[0], body.track)
    transcript = TranscriptBuilder(body.options(translate))
    entry = await router.registry.find_for("speech", body.model)
    events = router.speech.transcribe(entry, source, transcript.options)
    if body.stream:
        return sse.EventStream(_frames(events, transcript))
    async with contextlib.aclosing(events):
        async for event in events:
            transcript.take(event)
    media_type = MEDIA_TYPES.get(body.response_format, "text/plain")
    headers = {} if media_type == "application/json" else notices_header()
    return Response(transcript.render(body.response_format), 200, headers, media_type)


async def _frames(
    events: AsyncGenerator[Sound | SpeechEvent, None], transcript: TranscriptBuilder
) -> AsyncGenerator[bytes, None]:
    async with contextlib.aclosing(events):
        async for event in events:
            transcript.take(event)
            if isinstance(event, TranscriptDelta):
                yield sse.data({"type": "transcript.text.delta", "delta": event.text})
            else:
                # Something for each window, so that a long silence does not time the client out.
                yield b": listening\n\n"
    yield sse.data({"type": "transcript.text.done"} | transcript.summary())
    yield b"data: [DONE]\n\n"
