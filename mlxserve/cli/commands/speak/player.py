"""Plays speech on the default output device."""

import io
import time
from typing import Any

from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.synthesis import SAMPLE_RATE

# A writer may run 30 s ahead, so that the next sentence is made while this one plays.
_MAX_QUEUED_BYTES = 30 * SAMPLE_RATE * 2
_POLL_SECONDS = 0.05


class Player(io.RawIOBase):
    """A file that plays the 16-bit samples written to it. Closing it stops the sound at once."""

    def __init__(self) -> None:
        self._queued = bytearray()
        self._stream: Any = None
        try:
            # Importing it loads PortAudio, which only its wheel for macOS brings along.
            import sounddevice

            self._stream = sounddevice.RawOutputStream(
                SAMPLE_RATE, channels=1, dtype="int16", callback=self._fill
            )
            self._stream.start()
        except Exception as error:
            raise ServeError(f"sound cannot be played ({error}): write it with -o FILE") from None

    def writable(self) -> bool:
        return True

    def write(self, samples: Any) -> int:
        self._queued += samples
        self._wait_for(_MAX_QUEUED_BYTES)
        return len(samples)

    def finish(self) -> None:
        """Wait until everything has been heard."""
        self._wait_for(0)
        self._stream.stop()

    def close(self) -> None:
        if self._stream and not self.closed:
            self._stream.close()
        super().close()

    def _wait_for(self, queued_bytes: int) -> None:
        while len(self._queued) > queued_bytes and not self.closed and self._stream.active:
            time.sleep(_POLL_SECONDS)

    def _fill(self, buffer: Any, *_: object) -> None:
        """PortAudio's callback, on its own thread. It plays silence while nothing is queued."""
        samples = self._queued[: len(buffer)]
        del self._queued[: len(samples)]
        buffer[:] = bytes(samples.ljust(len(buffer), b"\0"))
