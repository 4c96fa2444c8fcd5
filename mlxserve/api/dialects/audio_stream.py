"""Encodes speech as it is made, for a response's body or a socket."""

import asyncio
import contextlib
import io
from collections.abc import AsyncGenerator

from mlxserve.protocol.synthesis import SAMPLE_RATE, AudioChunk, Encoding


class _Pipe(io.BytesIO):
    """A buffer that cannot seek, so that an encoder never returns to what has been sent."""

    def seekable(self) -> bool:
        return False

    def take(self) -> bytes:
        content = self.getvalue()
        self.seek(0)
        self.truncate()
        return content


class AudioStream:
    """A request's chunks, encoded as they come."""

    def __init__(
        self, chunks: AsyncGenerator[AudioChunk, None], encoding: Encoding, rate: int = SAMPLE_RATE
    ) -> None:
        self._chunks = chunks
        self._encoding = encoding
        self._rate = rate
        self.samples = 0

    async def encoded(self) -> AsyncGenerator[bytes, None]:
        """Yield the file's bytes. None come before the first sound, so an error gets its status."""
        # Imported late, since PyAV is slow to import and most servers never need it.
        from mlxserve.media.encoder import AudioEncoder

        pipe = _Pipe()
        encoder = AudioEncoder(pipe, self._encoding, self._rate)
        async with contextlib.aclosing(self._chunks) as chunks:
            async for chunk in chunks:
                await asyncio.to_thread(encoder.write, chunk)
                content = pipe.take()
                if content:
                    yield content
        encoder.close()
        self.samples = encoder.samples_out
        yield pipe.take()
