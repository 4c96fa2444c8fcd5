"""Decodes audio within the memory budget, though a header only estimates its length."""

import contextlib
from typing import TYPE_CHECKING

from mlxserve.media.job import MediaJob
from mlxserve.media.pool import CancelToken, MediaPool
from mlxserve.media.sources import Opener
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.notices import notify
from mlxserve.protocol.parts import Sound, Source
from mlxserve.protocol.transcription import RATE, SAMPLE_BYTES
from mlxserve.settings.declared import Settings

if TYPE_CHECKING:
    from mlxserve.media.audio import AudioReader
    from mlxserve.media.speakers import Separation


async def load_sound(
    job: MediaJob, pool: MediaPool, source: Source, opener: Opener, settings: Settings
) -> Sound | None:
    """Decode a source's audio into the job, reserving memory as the buffer grows.

    Returns None if there are no samples.
    """
    with contextlib.ExitStack() as stack:
        reader = await pool.run(job.token, lambda: _open(stack, source, opener))
        before, longest = job.held, int(settings.audio_max_duration * RATE)
        # An estimate may be far too high, and is no reason to refuse.
        frame_bytes = SAMPLE_BYTES * reader.num_buffers
        room = (job.budget.limit - before) // frame_bytes
        capacity, wanted = 0, reader.estimate + RATE
        while True:
            grown = max(min(wanted, longest, room), capacity + 1)
            await job.reserve((grown - capacity) * frame_bytes)
            capacity = grown
            if await pool.run(job.token, lambda: reader.fill(capacity, job.token)):  # noqa: B023
                break
            if capacity >= longest:
                limit = f"{settings.audio_max_duration:g} s"
                raise ServeError(f"it lasts more than {limit} (--audio-max-duration)")
            wanted = capacity + max(capacity // 4, 10 * RATE)
        pcm, digest = await pool.run(job.token, reader.finish)
        turns, channels = await pool.run(job.token, lambda: _separate(reader, job.token))
    job.shrink_to(before + len(pcm) * (1 + len(channels)))
    for notice in reader.notices:
        notify(notice, source.where)
    if not reader.count:
        return None
    job.content[digest] = pcm
    job.content.update(channels)
    return Sound(source.where, digest, 0, reader.count, source.uuid, reader.begins or 0.0, turns)


def _separate(reader: "AudioReader", token: CancelToken) -> "Separation":
    from mlxserve.media.speakers import separate

    return separate(reader.channels, token)


def _open(stack: contextlib.ExitStack, source: Source, opener: Opener) -> "AudioReader":
    from mlxserve.media.audio import AudioReader

    reader = AudioReader(stack.enter_context(opener()), source)
    stack.callback(reader.close)
    return reader
