"""Runs text-to-speech requests on a model's worker."""

import contextlib
import functools
from collections.abc import AsyncGenerator

from msgspec.structs import replace

from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol import wire
from mlxserve.protocol.errors import field_error
from mlxserve.protocol.notices import Notice, add_notice
from mlxserve.protocol.stages import Stage
from mlxserve.protocol.synthesis import SAMPLE_RATE, AudioChunk, SynthesisRequest
from mlxserve.router.metrics import note
from mlxserve.router.process.retry import retried_stream
from mlxserve.router.record import Amount, current_record
from mlxserve.router.tasks.gate import require
from mlxserve.router.tasks.sentences import is_speakable, split_sentences
from mlxserve.router.tasks.workers import WorkerClient

_SILENT_SAMPLES = SAMPLE_RATE // 10


class SynthesisClient:
    """The front's side of the text-to-speech task."""

    def __init__(self, workers: WorkerClient) -> None:
        self._workers = workers

    def speak(self, entry: Entry, request: SynthesisRequest) -> AsyncGenerator[AudioChunk, None]:
        """Stream a request's audio. Closing the generator, at any point, cancels the request."""
        require(entry, "tts")
        if not request.text.strip():
            raise field_error("input", "is empty")
        current_record().serve(entry.id)
        note(f"{len(request.text)} characters in")
        if not is_speakable(request.text):
            # A voice client sends each sentence of an answer, and one may be only an emoji.
            add_notice(Notice.about("input", "it holds no words to speak", lead="left out "))
            return _silence()
        return retried_stream(functools.partial(self._speak, entry, request))

    async def _speak(
        self, entry: Entry, request: SynthesisRequest
    ) -> AsyncGenerator[AudioChunk, None]:
        """Send each sentence once the last one's audio has been taken.

        So a client that reads slowly holds at most a sentence in memory, and delays no other.
        """
        record = current_record()
        record.restart()
        has_sound = False
        num_spoken = 0
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(self._workers.expect_load(entry))
            resident, _ = await stack.enter_async_context(self._workers.connect(entry))
            for sentence in split_sentences(request.text):
                with resident.worker.channel() as channel:
                    command = wire.Prepare(replace(request, text=sentence))
                    for notice in (await channel.ask(command, wire.Prepared)).notices:
                        add_notice(notice)
                    await self._workers.ensure_loaded(resident)
                    record.enter(Stage.DECODING)
                    record.amount = Amount(num_spoken, len(request.text), "characters")
                    num_spoken += len(sentence)
                    channel.send(wire.Start())
                    while True:
                        chunk = await channel.receive()
                        assert isinstance(chunk, AudioChunk)
                        if chunk.pcm:
                            has_sound = True
                            yield chunk
                        if chunk.is_last:
                            break
        self._workers.record_success(entry)
        if not has_sound:
            # Kokoro skips words that its voice's language cannot spell.
            raise field_error("input", "holds nothing that this voice can say")


async def _silence() -> AsyncGenerator[AudioChunk, None]:
    yield AudioChunk(bytes(2 * _SILENT_SAMPLES), SAMPLE_RATE, tempo=1.0, is_last=True)
