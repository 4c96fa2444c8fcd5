"""Transcribes a clip's sound. Whatever goes wrong with that, the model still gets the frames."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass

from mlxserve.media.budget import BudgetPreempted
from mlxserve.media.item import Item, as_serve_error
from mlxserve.media.job import MediaJob
from mlxserve.media.pool import MediaPool
from mlxserve.media.sound import load_sound
from mlxserve.protocol.errors import drop_tracebacks
from mlxserve.protocol.notices import Notice, add_notice, collect_notices, notify
from mlxserve.protocol.transcription import Segment
from mlxserve.settings.declared import Settings

# A segment's objects, without its text.
_SEGMENT_BYTES = 400


@dataclass(frozen=True)
class Transcriber:
    """A speech model."""

    # It differs if the model's files do.
    version: Hashable
    transcribe: Callable[[bytes | memoryview], Awaitable[list[Segment]]]


# Raises a `ServeError` that says why, if there is none.
FindTranscriber = Callable[[], Awaitable[Transcriber]]


async def speech_in(
    item: Item, job: MediaJob, pool: MediaPool, find: FindTranscriber, settings: Settings
) -> list[Segment]:
    """Return what is said in a clip, on the clip's own clock, or tell the user why not."""
    source = item.source
    try:
        transcriber = await find()
        key = item.fingerprint, source.start, source.end, source.track, transcriber.version
        transcript: tuple[list[Segment], list[Notice]] | None = job.budget.cache.get(key)
        if transcript is None:
            # As a task it has notices of its own, which are repeated whenever it is used.
            transcript = await asyncio.create_task(
                _transcribe(item, job, pool, transcriber, settings)
            )
            size = sum(_SEGMENT_BYTES + 4 * len(segment.text) for segment in transcript[0])
            job.budget.keep(key, transcript, size)
    except BudgetPreempted:
        raise
    except Exception as error:
        notify(f"left out the sound of {source.label}: {as_serve_error(error)}", source.where)
        drop_tracebacks(error)
        return []
    segments, notices = transcript
    for notice in notices:
        add_notice(Notice(notice.message, source.where))
    return segments


async def _transcribe(
    item: Item, job: MediaJob, pool: MediaPool, transcriber: Transcriber, settings: Settings
) -> tuple[list[Segment], list[Notice]]:
    assert item.opener
    notices = collect_notices()
    # The samples go when this ends, and may be the same as those of an audio part, which stay.
    held, content = job.held, job.content
    job.content = {}
    try:
        sound = await load_sound(job, pool, item.source, item.opener, settings)
        if sound is None:
            return [], notices
        segments = await transcriber.transcribe(job.content[sound.digest])
    finally:
        job.content = content
        job.shrink_to(held)
    # Words' times and tokens are most of a segment's memory, and the prompt has no use for them.
    return [
        Segment(segment.start + sound.begins, segment.end + sound.begins, segment.text)
        for segment in segments
    ], notices
