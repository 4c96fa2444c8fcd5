"""Splits live audio into turns, given how likely each chunk is to be speech.

It counts samples and reads no clock, so audio that is sent faster than it was spoken gives the same
turns.
"""

from dataclasses import dataclass
from typing import NamedTuple

from mlxserve.api.dialects.realtime.session import Eagerness, TurnDetection
from mlxserve.protocol.transcription import RATE, SAMPLE_BYTES

_BYTES_PER_MS = RATE * SAMPLE_BYTES // 1000
# Speech goes on until it is this much less likely than it had to be to start, as Silero advises.
_HYSTERESIS = 0.15
# Longer than the gaps between words, and enough to hold the last one's fading end.
_PAUSE_MS = 190


class _Waits(NamedTuple):
    """The milliseconds of silence that end a turn, by whether it sounds finished."""

    finished: int
    unfinished: int


_SEMANTIC_WAITS: dict[Eagerness, _Waits] = {
    "high": _Waits(250, 1000),
    "medium": _Waits(400, 2000),
    "auto": _Waits(400, 2000),
    "low": _Waits(800, 4000),
}


@dataclass(frozen=True)
class SpeechStarted:
    """A turn began, this long after the session's first sample."""

    ms: int


@dataclass(frozen=True)
class Paused:
    """The speaker has paused. No more audio is passed on unless they go on."""


@dataclass(frozen=True)
class MayHaveStopped:
    """The pause is long enough for a turn that sounds finished. If it does, call `stop`."""


@dataclass(frozen=True)
class SpeechStopped:
    """A turn ended, this long after the session's first sample."""

    ms: int


TurnEvent = bytes | SpeechStarted | Paused | MayHaveStopped | SpeechStopped


class TurnTracker:
    """Follows the turns of one speaker, and drops the silence between them.

    With `reports_pauses`, it holds back the silence after a pause. The turn can then be transcribed
    during that silence, and is complete the moment that it ends.
    """

    def __init__(
        self, config: TurnDetection, reports_pauses: bool, elapsed_bytes: int, speaking: bool
    ) -> None:
        self._threshold = config.threshold
        self._prefix_bytes = config.prefix_padding_ms * _BYTES_PER_MS
        self.is_semantic = config.type == "semantic_vad"
        self._reports_pauses = reports_pauses or self.is_semantic
        self._waits = _Waits(config.silence_duration_ms, config.silence_duration_ms)
        if self.is_semantic:
            self._waits = _SEMANTIC_WAITS[config.eagerness]
        self._elapsed_bytes = elapsed_bytes
        self.speaking = speaking
        self._quiet_ms = 0
        # The silence before a turn, or in a pause.
        self._held = b""

    def take(self, chunk: bytes, probability: float) -> list[TurnEvent]:
        """Return the audio that belongs to a turn, with the events in their places."""
        self._elapsed_bytes += len(chunk)
        if not self.speaking:
            return self._between_turns(chunk, probability)
        if probability < max(self._threshold - _HYSTERESIS, self._threshold / 2):
            return self._in_silence(chunk)
        audio, self._held, self._quiet_ms = self._held + chunk, b"", 0
        return [audio]

    def stop(self) -> SpeechStopped:
        """End the turn here."""
        self.speaking = False
        return SpeechStopped(self._elapsed_bytes // _BYTES_PER_MS)

    def flush(self, unscored: bytes) -> bytes:
        """End the turn, and return the audio that is held back, and then `unscored`."""
        self._elapsed_bytes += len(unscored)
        held, self._held, self.speaking = self._held, b"", False
        return held + unscored

    def _between_turns(self, chunk: bytes, probability: float) -> list[TurnEvent]:
        audio = self._held[max(len(self._held) - self._prefix_bytes, 0) :] + chunk
        if probability < self._threshold:
            self._held = audio[max(len(audio) - self._prefix_bytes, 0) :]
            return []
        self._held, self.speaking, self._quiet_ms = b"", True, 0
        return [SpeechStarted((self._elapsed_bytes - len(audio)) // _BYTES_PER_MS), audio]

    def _in_silence(self, chunk: bytes) -> list[TurnEvent]:
        before = self._quiet_ms
        self._quiet_ms += len(chunk) // _BYTES_PER_MS
        events: list[TurnEvent] = []
        if self._reports_pauses and before >= _PAUSE_MS:
            self._held += chunk
        else:
            events.append(chunk)
        if self._quiet_ms >= self._waits.unfinished:
            events.append(self.stop())
        elif self._reports_pauses and before < _PAUSE_MS <= self._quiet_ms:
            events.append(Paused())
        elif self.is_semantic and before < self._waits.finished <= self._quiet_ms:
            events.append(MayHaveStopped())
        return events
