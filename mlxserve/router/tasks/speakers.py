"""Transcribes a file and says who spoke: by its channels, or else by a diarization model."""

import contextlib
import itertools
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from mlxserve.hub.catalog.entry import Entry
from mlxserve.media.job import MediaJob
from mlxserve.media.loader import MediaLoader
from mlxserve.protocol.errors import Fault, field_error
from mlxserve.protocol.notices import Notice, add_notice
from mlxserve.protocol.parts import Sound, Source
from mlxserve.protocol.stages import Stage
from mlxserve.protocol.transcription import (
    RATE,
    SAMPLE_BYTES,
    Completed,
    Progress,
    Segment,
    SpeechEvent,
    TranscriptDelta,
    TranscriptionOptions,
)
from mlxserve.router.process.retry import retried, retried_stream
from mlxserve.router.record import current_record
from mlxserve.router.registry import ModelRegistry
from mlxserve.router.tasks.attribution import Timeline, speaker_label
from mlxserve.router.tasks.channel_turns import TurnStream
from mlxserve.router.tasks.transcription import SpeechClient
from mlxserve.settings.sources import Config

SUGGESTED_MODEL = "mlx-community/diar_streaming_sortformer_4spk-v2.1-fp16"
# Played to the model between one known speaker's sample and the next.
_SILENCE = bytes(RATE * SAMPLE_BYTES)
_REFERENCES = "known_speaker_references"

Events = AsyncGenerator[Sound | SpeechEvent, None]
Span = tuple[float, float]
Key = TypeVar("Key")


@dataclass(frozen=True)
class SpeakerOptions:
    """How a request wants its speakers found and named."""

    # Each name has a sample of its voice, or else they go to the speakers in order.
    names: list[str]
    references: list[Source]
    # The diarization model to use. With none, channels come first, and then any model on disk.
    model: str | None


@dataclass(frozen=True)
class _Recording:
    """A request's decoded audio."""

    job: MediaJob
    sound: Sound
    # The known speakers' samples, by name.
    references: dict[str, Sound]
    # The names that have no sample.
    ordered_names: list[str]
    model_name: str | None


class SpeakerClient:
    """Joins a speech model's transcript to the speakers' turns."""

    def __init__(
        self, config: Config, media: MediaLoader, speech: SpeechClient, registry: ModelRegistry
    ) -> None:
        self._config = config
        self._media = media
        self._speech = speech
        self._find_model = registry.find_diarizer

    def transcribe(
        self, entry: Entry, source: Source, options: TranscriptionOptions, wanted: SpeakerOptions
    ) -> Events:
        """Like `SpeechClient.transcribe`, but each segment has a speaker. Read no delta's text."""
        current_record().serve(entry.id)
        return retried_stream(lambda: self._transcribe(entry, source, options, wanted))

    async def _transcribe(
        self, entry: Entry, source: Source, options: TranscriptionOptions, wanted: SpeakerOptions
    ) -> Events:
        current_record().restart()
        with contextlib.closing(self._media.job()) as job:
            await self._speech.check(entry, options)
            if wanted.model:
                await self._find_model(wanted.model)
            sources = [replace(source, by_channel=not wanted.model), *wanted.references]
            with current_record().during(Stage.MEDIA):
                loaded = await self._media.load(job, sources, self._config.settings())
            sound, *samples = (part for part in loaded if isinstance(part, Sound))
            references = dict(zip(wanted.names, samples, strict=False))
            ordered_names = [name for name in wanted.names if name not in references]
            recording = _Recording(job, sound, references, ordered_names, wanted.model)
            if sound.turns:
                events = self._by_channel(entry, options, recording)
            else:
                events = self._by_model(entry, options, recording)
            async with contextlib.aclosing(events):
                async for event in events:
                    yield event

    async def _by_channel(
        self, entry: Entry, options: TranscriptionOptions, recording: _Recording
    ) -> Events:
        sound = recording.sound
        stream = TurnStream(sound.turns, await self._name_channels(recording))
        pieces = []
        for turn in sound.turns:
            pcm = recording.job.content[turn.digest]
            pieces.append(pcm[turn.first * SAMPLE_BYTES : turn.last * SAMPLE_BYTES])
        events = self._speech.hear(entry, replace(options, cuts=stream.cuts), sound, pieces)
        async with contextlib.aclosing(events):
            async for event in events:
                match event:
                    case TranscriptDelta():
                        yield TranscriptDelta(event.item, "", stream.take(event.segments))
                    case Progress():
                        yield Progress(event.samples * sound.last // stream.cuts[-1])
                    case Completed():
                        yield TranscriptDelta(event.item, "", stream.finish())
                        yield event
                    case _:
                        yield event

    async def _by_model(
        self, entry: Entry, options: TranscriptionOptions, recording: _Recording
    ) -> Events:
        model = await self._find_model(recording.model_name)
        if model is None:
            raise field_error(
                recording.sound.where,
                ": it has no channel or track for each speaker, so telling them apart needs a "
                f"diarization model. Get one with `mlxserve pull {SUGGESTED_MODEL}`",
                Fault.UNSUPPORTED,
            )
        timeline, names = await self._diarize(model, recording)
        changes = [round(time * RATE) for time in timeline.changes()]
        options = replace(options, words_if_supported=True, cuts_if_no_words=changes)
        sound = recording.sound
        events = self._speech.hear(entry, options, sound, [recording.job.content[sound.digest]])
        # A speaker is named at their first word, so that a cough takes no name.
        spare_names = _spare_names(recording)
        async with contextlib.aclosing(events):
            async for event in events:
                if not isinstance(event, TranscriptDelta):
                    yield event
                    continue
                segments = []
                for segment in event.segments:
                    for part in timeline.attribute(segment):
                        if part.speaker not in names:
                            names[part.speaker] = next(spare_names)
                        segments.append(replace(part, speaker=names[part.speaker]))
                yield TranscriptDelta(event.item, "", segments)

    async def _name_channels(self, recording: _Recording) -> dict[int, str]:
        """Name the channels' speakers in order, except those whose voices match a sample."""
        turns = recording.sound.turns
        names: dict[int, str] = {}
        model = await self._find_model(recording.model_name) if recording.references else None
        if model is not None:
            timeline, known = await self._diarize(model, recording)
            spans: dict[int, list[Span]] = {turn.speaker: [] for turn in turns}
            for turn in turns:
                spans[turn.speaker].append((turn.heard_first / RATE, turn.heard_last / RATE))
            for speaker, voice in _match(timeline, spans).items():
                if voice in known:
                    names[speaker] = known[voice]
        elif recording.references:
            cause = f"matching voices needs a diarization model, such as {SUGGESTED_MODEL}"
            add_notice(Notice.about(_REFERENCES, cause, lead="left out "))
        spare_names = _spare_names(recording)
        for speaker in range(max(turn.speaker for turn in turns) + 1):
            if speaker not in names:
                names[speaker] = next(spare_names)
        return names

    async def _diarize(
        self, model: Entry, recording: _Recording
    ) -> tuple[Timeline, dict[str | None, str]]:
        """Return the recording's turns, and the names of the model's speakers who are known.

        The known speakers' samples are played to the model first, so it tells them from the rest.
        """
        content = recording.job.content
        pieces: list[bytes | memoryview] = []
        spans: dict[str, list[Span]] = {}
        lead = 0.0
        for name, sample in recording.references.items():
            spans[name] = [(lead, lead + sample.last / RATE)]
            pieces += [content[sample.digest], _SILENCE]
            lead += (sample.last + len(_SILENCE) // SAMPLE_BYTES) / RATE
        pieces.append(content[recording.sound.digest])
        turns = await retried(lambda: self._find_turns(model, pieces))

        voices = _match(Timeline(turns), spans)
        for name in spans:
            if name not in voices:
                cause = f"the model found no voice of its own in the sample of {name}"
                add_notice(Notice.about(_REFERENCES, cause, lead="left out one of "))
        timeline = Timeline(turn.shifted(-lead) for turn in turns if turn.end > lead)
        return timeline, {voice: name for name, voice in voices.items()}

    async def _find_turns(self, model: Entry, pieces: list[bytes | memoryview]) -> list[Segment]:
        turns = []
        async with (
            self._speech.listen(model, TranscriptionOptions(), "diarization") as listener,
            contextlib.aclosing(listener.transcribe(*pieces)) as events,
        ):
            async for event in events:
                if isinstance(event, TranscriptDelta):
                    turns += event.segments
        return turns


def _spare_names(recording: _Recording) -> Iterator[str]:
    """The names for speakers who match no sample: any that were given, and then letters."""
    yield from recording.ordered_names
    for index in itertools.count(len(recording.ordered_names)):
        label = speaker_label(index)
        if label not in recording.references and label not in recording.ordered_names:
            yield label


def _match(timeline: Timeline, spans: dict[Key, list[Span]]) -> dict[Key, str]:
    """Pair each key with the speaker who talks the most in its spans. None is paired twice."""
    pairs = []
    for key, its_spans in spans.items():
        seconds = timeline.seconds_by_speaker(its_spans)
        if seconds:
            speaker = max(seconds, key=seconds.__getitem__)
            pairs.append((seconds[speaker], key, speaker))
    matched: dict[Key, str] = {}
    for _, key, speaker in sorted(pairs, key=lambda pair: -pair[0]):
        if speaker not in matched.values():
            matched[key] = speaker
    return matched
