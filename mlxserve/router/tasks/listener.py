"""The front's end of an audio stream to a speech model."""

import asyncio
from collections.abc import AsyncGenerator

from mlxserve.protocol import wire
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.transcription import (
    RATE,
    SAMPLE_BYTES,
    Completed,
    Progress,
    SpeechEvent,
    TranscriptionOptions,
)
from mlxserve.router.process.handle import Channel
from mlxserve.router.record import Amount

_SLICE_BYTES = 10 * RATE * SAMPLE_BYTES
_MAX_COMMITS = 64


class Listener:
    """Sends audio to a speech model and receives its transcription events.

    Sending blocks while the model is far behind, so another task must be receiving.
    """

    def __init__(
        self, channel: Channel, options: TranscriptionOptions, backlog_seconds: float
    ) -> None:
        self._channel = channel
        self._max_backlog = backlog_seconds * RATE
        self._samples_sent = 0
        self._samples_done = 0
        self._open_commits = 0
        self._progressed = asyncio.Event()
        self._failed = False
        self._leaving = False
        self.configure(options)

    @property
    def amount(self) -> Amount:
        """How much of the audio that has been sent the model has heard."""
        done, sent = self._samples_done / RATE, self._samples_sent / RATE
        return Amount(round(done, 1), round(sent, 1), "seconds")

    def configure(self, options: TranscriptionOptions) -> None:
        """Set the options for the audio that follows."""
        self._channel.send(wire.ConfigureTranscription(options))

    async def append(self, pcm: bytes | memoryview) -> None:
        """Send PCM audio."""
        for start in range(0, len(pcm), _SLICE_BYTES):
            await self._apply_backpressure()
            piece = bytes(pcm[start : start + _SLICE_BYTES])
            self._samples_sent += len(piece) // SAMPLE_BYTES
            self._channel.send(wire.AppendAudio(piece))

    async def commit(self) -> None:
        """End the current item, whose transcript then ends with `Completed`."""
        self._open_commits += 1
        self._channel.send(wire.CommitAudio())
        await self._apply_backpressure()

    def preview(self) -> int:
        """Ask how the current item would end here. Returns the `samples` of that `Preview`."""
        self._channel.send(wire.PreviewAudio())
        return self._samples_sent

    def clear(self) -> None:
        """Discard the audio that is not yet committed."""
        self._channel.send(wire.ClearAudio())

    def leave(self) -> None:
        """Make `receive` raise, once the committed items are complete."""
        self._leaving = True
        # This wakes a `receive` that is waiting.
        self._channel.inbox.put_nowait(Progress(self._samples_done))

    async def receive(self) -> SpeechEvent:
        try:
            if self._leaving and not self._open_commits:
                raise ServeError("the model was unloaded", Fault.UNAVAILABLE)
            event = await self._channel.receive()
        except ServeError:
            self._failed = True
            raise
        finally:
            self._progressed.set()
        assert isinstance(event, SpeechEvent)
        if isinstance(event, Progress):
            self._samples_done = max(self._samples_done, event.samples)
        elif isinstance(event, Completed):
            self._open_commits -= 1
        return event

    async def transcribe(self, *pieces: bytes | memoryview) -> AsyncGenerator[SpeechEvent, None]:
        """Transcribe a whole recording, or pieces of one laid end to end, as one item."""

        async def send() -> None:
            for pcm in pieces:
                await self.append(pcm)
            await self.commit()

        sending = asyncio.create_task(send())
        try:
            while True:
                event = await self.receive()
                yield event
                if isinstance(event, Completed):
                    return
        finally:
            sending.cancel()

    async def _apply_backpressure(self) -> None:
        while not self._failed and (
            self._samples_sent - self._samples_done > self._max_backlog
            or self._open_commits > _MAX_COMMITS
        ):
            self._progressed.clear()
            await self._progressed.wait()
