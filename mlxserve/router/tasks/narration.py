"""Finds the speech model that transcribes clips: the one that is named, or else one on disk."""

import asyncio
import functools

from mlxserve.hub.catalog.catalog import known_folders, scan
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.scanner import Scanner
from mlxserve.media.narration import Transcriber
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.transcription import Segment, TranscriptDelta, TranscriptionOptions
from mlxserve.router.record import unrecorded
from mlxserve.router.tasks.transcription import SpeechClient
from mlxserve.settings.sources import Config

# Up to the size of Whisper large-v3-turbo, a larger model is worth its time and memory.
_PREFERRED_BYTES = 2 * 2**30
_SUGGESTED = "openai/whisper-base"


class Narrator:
    """Transcribes the sound of clips. `named` is the model of --video-transcriber."""

    def __init__(self, config: Config, speech: SpeechClient, named: Entry | None) -> None:
        self._config = config
        self._speech = speech
        self._named = named
        self._scanner = Scanner()

    async def transcriber(self) -> Transcriber:
        """Return the model to use now. It is looked for each time, since a pull may bring one."""
        entry = await asyncio.to_thread(self._choose)
        return Transcriber((entry.path, entry.stamp), functools.partial(self._transcribe, entry))

    def _choose(self) -> Entry:
        if self._named:
            return self._named.latest("speech")
        entries = scan(known_folders(self._config.settings()), self._scanner).entries
        able = [entry for entry in entries if entry.task == "speech" and not entry.why_unloadable()]
        if not able:
            advice = f"`mlxserve pull {_SUGGESTED}` gets one"
            raise ServeError(f"no speech model is on disk, and {advice}")
        able.sort(key=lambda entry: entry.checkpoint.stored_bytes)
        modest = [entry for entry in able if entry.checkpoint.stored_bytes <= _PREFERRED_BYTES]
        return modest[-1] if modest else able[0]

    async def _transcribe(self, entry: Entry, pcm: bytes | memoryview) -> list[Segment]:
        segments: list[Segment] = []
        # For the request, all of this is work on its media.
        with unrecorded():
            async with self._speech.listen(entry, TranscriptionOptions()) as listener:
                async for event in listener.transcribe(pcm):
                    if isinstance(event, TranscriptDelta):
                        segments += event.segments
        return segments
