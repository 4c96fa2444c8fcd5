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

from mlxserve.api.dialects.openai.paragraphs import ParagraphWriter
from mlxserve.api.dialects.openai.subtitles import SubtitleFormat, render_subtitles
from mlxserve.api.dialects.openai.transcripts import MEDIA_TYPES, Format, TranscriptBuilder
from mlxserve.api.dialects.options import unsupported
from mlxserve.api.server import sse
from mlxserve.api.server.decoding import decode
from mlxserve.api.server.form import read_form
from mlxserve.api.server.http import HttpCall
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.errors import field_error
from mlxserve.protocol.notices import notices_header
from mlxserve.protocol.parts import Sound, Source
from mlxserve.protocol.transcription import Segment, SpeechEvent, TranscriptionOptions
from mlxserve.router.router import Router
from mlxserve.router.tasks.speakers import SpeakerOptions

_LISTS = (
    "timestamp_granularities",
    "include",
    "languages",
    "keywords",
    "known_speaker_names",
    "known_speaker_references",
)
# As at OpenAI. No more than this is heard of a known speaker's sample.
_REFERENCE_SECONDS = 10.0
# SubRip has two digits for the hours.
_MAX_SECONDS = 100 * 3600 - 1

SpeakerName = Annotated[str, Meta(max_length=64)]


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
    paragraphs: bool = False
    diarize: bool = False
    diarization_model: str | None = None
    known_speaker_names: Annotated[list[SpeakerName], Meta(max_length=64)] = []
    known_speaker_references: Annotated[list[str], Meta(max_length=8)] = []

    @property
    def wants_speakers(self) -> bool:
        return self.diarize or self.response_format == "diarized_json"

    @property
    def _wants_paragraphs(self) -> bool:
        """Speakers' names need paragraphs, in a format that has no other place for them."""
        return self.paragraphs or (self.diarize and self.response_format in ("json", "text"))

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
        if self.stream and self.response_format not in ("json", "text", "diarized_json"):
            raise field_error("stream", "needs the format diarized_json, json or text")
        self._check_speakers()
        is_subtitles = self.response_format in ("srt", "vtt")
        return TranscriptionOptions(
            translate=translate,
            language=self.language,
            languages=self.languages,
            prompt=self.prompt,
            keywords=self.keywords,
            temperature=self.temperature or 0.0,
            words=words,
            words_if_supported=bool(self.include) or is_subtitles or self._wants_paragraphs,
            early_text=self.stream,
        )

    def builder(self, options: TranscriptionOptions) -> TranscriptBuilder:
        """What collects the events of one file, into the reply that these fields ask for."""
        paragraphs = ParagraphWriter() if self._wants_paragraphs else None
        return TranscriptBuilder(options, self.response_format, paragraphs, bool(self.include))

    def transcribe(
        self, router: Router, entry: Entry, file: str | io.BytesIO, options: TranscriptionOptions
    ) -> AsyncGenerator[Sound | SpeechEvent, None]:
        """Transcribe an upload, or a recording at a path, a URL or a data URI."""
        source = Source("file", _location(file), "audio", track=self.track)
        if not self.wants_speakers:
            return router.speech.transcribe(entry, source, options)
        references = [
            Source(
                f"known_speaker_references[{index}]",
                _location(url),
                "audio",
                end=_REFERENCE_SECONDS,
            )
            for index, url in enumerate(self.known_speaker_references)
        ]
        speakers = SpeakerOptions(self._names(), references, self.diarization_model)
        return router.speakers.transcribe(entry, source, options, speakers)

    def _names(self) -> list[str]:
        # A line break in a name would begin a paragraph, or end a cue.
        return [" ".join(name.split()) for name in self.known_speaker_names]

    def _check_speakers(self) -> None:
        for name in ("known_speaker_names", "known_speaker_references", "diarization_model"):
            if getattr(self, name) and not self.wants_speakers:
                raise field_error(name, "needs the format diarized_json, or `diarize`")
        names, references = self._names(), self.known_speaker_references
        if "" in names or len(set(names)) < len(names):
            raise field_error("known_speaker_names", "has a name that is empty or repeated")
        if references and len(references) != len(names):
            cause = f"has {len(references)} sample(s) for {len(names)} name(s): give one for each"
            raise field_error("known_speaker_references", cause)


class SubtitlesBody(Struct, kw_only=True):
    """A transcript to make subtitles of, as `verbose_json` gives it."""

    segments: list[Segment]
    response_format: SubtitleFormat = "srt"


def _location(file: str | io.BytesIO) -> memoryview | io.BytesIO:
    if isinstance(file, str):
        return memoryview(msgspec.json.encode(file))
    return file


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
    return Response(text, media_type=MEDIA_TYPES[body.response_format])


async def _answer(router: Router, call: HttpCall, translate: bool) -> ASGIApp:
    form = await read_form(call)
    files = form.pop("file", [])
    if len(files) != 1:
        raise field_error("file", "is required, once")
    body = AudioBody.of(_text_fields(form))
    transcript = body.builder(body.options(translate))
    entry = await router.registry.find_for("speech", body.model)
    events = body.transcribe(router, entry, files[0], transcript.options)
    if body.stream:
        return sse.EventStream(_frames(events, transcript))
    async with contextlib.aclosing(events):
        async for event in events:
            transcript.take(event)
    media_type = MEDIA_TYPES[body.response_format]
    headers = {} if media_type == "application/json" else notices_header()
    return Response(transcript.render(), 200, headers, media_type)


def _text_fields(form: dict[str, list[str | io.BytesIO]]) -> dict[str, str | list[str]]:
    """A form's fields that are not empty. Of one that is no list, the last value counts."""
    fields: dict[str, str | list[str]] = {}
    for name, values in form.items():
        texts = [value for value in values if isinstance(value, str) and value]
        if name == "known_speaker_references" and not all(isinstance(each, str) for each in values):
            raise field_error(name, "takes each sample as a data URL, and not as an upload")
        if name in _LISTS:
            fields[name] = texts
        elif texts:
            fields[name] = texts[-1]
    return fields


async def _frames(
    events: AsyncGenerator[Sound | SpeechEvent, None], transcript: TranscriptBuilder
) -> AsyncGenerator[bytes, None]:
    async with contextlib.aclosing(events):
        async for event in events:
            frames = transcript.take(event)
            for frame in frames:
                yield sse.data(frame)
            if not frames:
                # Something for each window, so that a long silence does not time the client out.
                yield b": listening\n\n"
    yield sse.data({"type": "transcript.text.done"} | transcript.summary())
    yield b"data: [DONE]\n\n"
